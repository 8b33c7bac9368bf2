"""The photos that a run uses when it is given none: public-domain and CC0 files inside scikit-image."""

from importlib.resources import files
from pathlib import Path

from cycletrain.data.source import bicubic_pair
from cycletrain.images.pixels import ImagePair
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
    folder = Path(str(files("skimage"))) / "data"
    return [bicubic_pair(Path(name).stem, read_image(folder / name), scale) for name in names]
