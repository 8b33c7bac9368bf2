"""The photos that a run uses when it is given none. `photos/README.md` credits them."""

from pathlib import Path

from cycletrain.data.source import bicubic_pair
from cycletrain.images.arrays import ImagePair
from cycletrain.images.read import read_image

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
    folder = Path(__file__).with_name("photos")
    return [bicubic_pair(Path(name).stem, read_image(folder / name), scale) for name in names]
