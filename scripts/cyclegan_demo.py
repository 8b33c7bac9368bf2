"""Unpaired denoising with recipe=cyclegan: the scores and the picture of docs/cyclegan.md."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import cycletrain
from cycletrain.cli.main import main as command
from cycletrain.data.demo import HELD_OUT, demo_pairs
from cycletrain.evaluation.samples import sample_strip
from cycletrain.images.arrays import Pixels

SIGMA = 25
CROP = np.s_[100:292, 180:372]


def noisy(clean: Pixels, seed: int) -> Pixels:
    noise = np.random.default_rng(seed).normal(0, SIGMA, clean.shape)
    return (clean + noise).round().clip(0, 255).astype(np.uint8)


def save(files: list[Path], folder: Path, *, with_noise: bool) -> Path:
    folder.mkdir(parents=True)
    for seed, path in enumerate(files):
        clean = np.asarray(Image.open(path).convert("RGB"))
        Image.fromarray(noisy(clean, seed) if with_noise else clean).save(folder / f"{path.stem}.png")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "test_photos", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    output, photos = arguments.output, sorted(arguments.photos.iterdir())
    first = save(photos[::2], output / "noisy", with_noise=True)
    second = save(photos[1::2], output / "clean", with_noise=False)
    test = save(sorted(arguments.test_photos.iterdir()), output / "test", with_noise=True)
    words = ["recipe=cyclegan", f"data.lr={first}", f"data.hr={second}", f"run_dir={output / 'run'}"]
    run = cycletrain.train([*words, "steps=1000", *arguments.overrides]).run_dir
    # At scale 1, bicubic leaves the noisy images as they are.
    for model in (["bicubic", "--scale=1"], [str(run)]):
        command(["evaluate", *model, str(arguments.test_photos), "--lr", str(test)])

    clean = demo_pairs(HELD_OUT[1:], 1)[0].hr
    given = noisy(clean, 0)
    panels = {"noisy": given, "generator": cycletrain.Model(run).upscale(given), "HR": clean}
    strip = sample_strip({name: Image.fromarray(image[CROP]) for name, image in panels.items()})
    strip.save(output / "cyclegan.png")


if __name__ == "__main__":
    main()
