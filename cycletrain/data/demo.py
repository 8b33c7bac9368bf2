"""The photos that a run uses when it is given none. `photos/README.md` credits them."""

from pathlib import Path

from cycletrain.data.source import bicubic_pair
from cycletrain.images.arrays import ImagePair
from cycletrain.images.read import read_image

PHOTOS = Path(__file__).with_name("photos")
TRAINING = (
    "astronaut.png",
    "brick.png",
    "chelsea.png",
    "grass.png",
    "gravel.png",
    "rocket.jpg",
    "text.png",
)
HELD_OUT = ("camera.png", "coffee.png")


def demo_pairs(names: tuple[str, ...], scale: int) -> list[ImagePair]:
    return [bicubic_pair(Path(name).stem, read_image(PHOTOS / name), scale) for name in names]
