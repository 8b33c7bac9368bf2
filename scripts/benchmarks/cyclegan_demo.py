"""Three tasks for recipe=cyclegan whose right answer is known. See docs/measurements.md.

The two domains are made from different halves of the photos. DATA holds BSD200/HR, Set5/HR, Set14/HR and
cameras/canon/{train,test}/{HR,LR}.
"""

import argparse
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import cycletrain
from cycletrain.data.demo import HELD_OUT, demo_pairs
from cycletrain.evaluation.samples import sample_strip
from cycletrain.images.arrays import Pixels
from cycletrain.images.read import read_image
from cycletrain.images.resize import bicubic_up, round_like

SIGMA = 25
CROP = np.s_[100:292, 180:372]


def noisy(clean: Pixels) -> Pixels:
    noise = np.random.default_rng(zlib.crc32(clean.tobytes())).normal(0, SIGMA, clean.shape)
    return round_like(clean, clean + noise)


def faded(clean: Pixels) -> Pixels:
    return round_like(clean, clean * np.array([0.55, 0.6, 0.7]) + np.array([80, 70, 35]))


def third(path: Path) -> Pixels:
    with Image.open(path) as image:
        size = image.width // 3, image.height // 3
        return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))


def soft(path: Path) -> Pixels:
    """The same scene, as the camera shot it without zooming in."""
    return bicubic_up(read_image(path.parent.with_name("LR") / path.name), 4)


class Task(NamedTuple):
    training: str
    test: str
    given: Callable[[Path], Pixels]
    wanted: Callable[[Path], Pixels]


TASKS = {
    "colour": Task("BSD200/HR", "Set14/HR", lambda path: faded(third(path)), third),
    "noise": Task("BSD200/HR", "Set5/HR", lambda path: noisy(read_image(path)), read_image),
    "softness": Task("cameras/canon/train/HR", "cameras/canon/test/HR", soft, read_image),
}


def make_folders(task: Task, data: Path, output: Path) -> list[str]:
    training, test = (sorted((data / folder).iterdir()) for folder in (task.training, task.test))
    folders = {
        "lr": (training[::2], task.given),
        "hr": (training[1::2], task.wanted),
        "val_lr": (test, task.given),
        "val_hr": (test, task.wanted),
    }
    for key, (files, make) in folders.items():
        (output / key).mkdir(parents=True)
        for path in files:
            Image.fromarray(make(path).squeeze()).save(output / key / f"{path.stem}.png")
    return [f"data.{key}={output / key}" for key in folders]


def draw(run: Path, spoil: Callable[[Pixels], Pixels], path: Path) -> None:
    clean = demo_pairs(HELD_OUT[1:], 1)[0].hr
    given = spoil(clean)
    panels = {"input": given, "generator": cycletrain.Model(run).upscale(given), "HR": clean}
    sample_strip({name: Image.fromarray(image[CROP]) for name, image in panels.items()}).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("output", metavar="OUTPUT", type=Path)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    arguments = parser.parse_args()
    words = make_folders(TASKS[arguments.task], arguments.data, arguments.output)
    words += ["recipe=cyclegan", "steps=1500", "validate_every=100000", f"run_dir={arguments.output / 'run'}"]
    started = time.monotonic()
    result = cycletrain.train([*words, *arguments.overrides])
    # At scale 1, the scores of bicubic are those of the inputs as they are.
    print(f"{result}, in {time.monotonic() - started:.0f} s")
    if spoil := {"colour": faded, "noise": noisy}.get(arguments.task):
        draw(result.run_dir, spoil, arguments.output / "cyclegan.png")


if __name__ == "__main__":
    main()
