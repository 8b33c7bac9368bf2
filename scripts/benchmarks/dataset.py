"""What a dataset of DIV2K's size costs: `inspect`, one more image, and validation. It needs Linux and 12 GB.

The images are mosaics of the photos in PHOTOS, so that they differ, and decode as slowly as real ones.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

_PIECE = 320
_SHORT_RUN = ("steps=2", "wandb.mode=disabled", "compile=false")


def mosaic(photos: list[np.ndarray], path: Path, seed: int, width: int = 2040, height: int = 1356) -> None:
    if not path.exists():
        chosen = np.random.default_rng(seed).integers(
            len(photos), size=(-(-height // _PIECE), -(-width // _PIECE))
        )
        pixels = np.vstack([np.hstack([photos[index] for index in row]) for row in chosen])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[:height, :width]).save(path, compress_level=1)


def command(work: Path, *words: object) -> tuple[float, float]:
    """Its seconds, and its peak MB."""
    began, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(work / "cache")}
    with (work / "log").open("w") as log:
        words = (sys.executable, "-m", "cycletrain", *words)
        process = subprocess.Popen(list(map(str, words)), cwd=work, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status and words[3] != "inspect":  # The mosaics share pieces, of which it may warn.
        sys.exit((work / "log").read_text())
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", metavar="PHOTOS", type=Path, help=f"of {_PIECE} pixels a side or more")
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--parts", nargs="+", choices=("inspect", "cache", "validation"))
    arguments = parser.parse_args()
    work, parts = arguments.work.absolute(), arguments.parts or ("inspect", "cache", "validation")
    photos = [
        np.asarray(Image.open(each).convert("RGB"))[:_PIECE, :_PIECE] for each in arguments.photos.iterdir()
    ]
    hr = work / "DIV2K/DIV2K_train_HR"
    files = [hr / f"{number:04}.png" for number in range(1, 801)]
    (hr / "0000.png").unlink(missing_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda each: mosaic(photos, each, int(each.stem)), files))
        if "inspect" in parts:
            began = time.perf_counter()
            list(pool.map(lambda each: np.asarray(Image.open(each)).shape, files))
            decoding = time.perf_counter() - began
            first, second = (command(work, "inspect", hr, f"--cache-dir=facts-{began}")[0] for _ in range(2))
            print(
                f"Decoding {decoding:.1f} s; inspect {first / decoding:.2f}x; again {second:.1f} s",
                flush=True,
            )
    if "cache" in parts:
        words = "train", "experiment=div2k", *_SHORT_RUN, "generator.depth=1", "generator.width=8"
        seconds = [command(work, *words)[0], command(work, *words)[0]]
        mosaic(photos, hr / "0000.png", 0)
        first, same, more = *seconds, command(work, *words)[0]
        print(f"A run: first {first:.1f} s, again {same:.1f} s, with one more image {more:.1f} s", flush=True)
    if "validation" in parts:
        mosaic(photos, work / "large/a.png", 0, 6000, 4000)
        for recipe in ("supervised", "round_trip"):
            sets = {"5": f"{hr}/000[1-5].png", "100": f"{hr}/01??.png", "24 MP": work / "large"}
            costs = {
                name: command(work, "train", f"recipe={recipe}", *_SHORT_RUN, f"data.val_hr={place}")
                for name, place in sets.items()
            }
            print(
                recipe,
                *(f"{n}: {s:.0f} s, {mb:.0f} MB, {mb / costs['5'][1]:.2f}x;" for n, (s, mb) in costs.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
