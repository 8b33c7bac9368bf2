"""What runs cost apart from their steps: large folders, long runs, large pictures, measuring and guarding.

Memory is the process's own, without mapped files, which the system can take back. It needs Linux.
"""

import argparse
import contextlib
import ctypes
import io
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import numpy as np
import skimage.data
from PIL import Image

from cycletrain.cli.main import main as cycletrain
from cycletrain.data.patches import PatchSampler
from cycletrain.engine.fast.guard import Guard
from cycletrain.training.step.runner import StepRunner

FOLDERS = {"800 small": (800, 480, 360), "8,000 small": (8000, 480, 360), "800 2K": (800, 2040, 1356)}
ROUND = 25
MADV_PAGEOUT = 21


def photo(width: int, height: int, seed: int = 0) -> Image.Image:
    tile = np.roll(skimage.data.coffee(), 37 * seed, (0, 1))
    return Image.fromarray(np.pad(tile, [(0, height), (0, width), (0, 0)], "symmetric")[:height, :width])


def watch(*words: object, started: Path | None = None) -> tuple[float, list[tuple[float, float]]]:
    """The seconds until a real command ends or `started` exists, and its own and whole MB over time."""
    began, seconds, samples = time.perf_counter(), None, []
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "cycletrain", *map(str, words)], stdout=log, stderr=log
        )
        while process.poll() is None:
            found = dict(
                re.findall(r"(RssAnon|VmHWM):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            )
            if len(found) == 2:
                samples.append((int(found["RssAnon"]) / 1000, int(found["VmHWM"]) / 1000))
            if seconds is None and started is not None and started.exists():
                seconds = time.perf_counter() - began
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds or time.perf_counter() - began, samples


def train_here(folder: Path, *words: str) -> None:
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        status = cycletrain(
            ["train", f"run_dir={tempfile.mkdtemp(dir=folder)}", "wandb.mode=disabled", *words]
        )
    if status:
        sys.exit(said.getvalue())


def mapped_over_memory(folder: Path, words: list[str], on_disk: bool) -> float:
    """Whole steps of one run, whose sampler takes turns between the mapped pixels and a copy in memory.

    With `on_disk`, the system starts with none of the mapped pages.
    """
    times: list[float] = []

    class TakingTurns:
        def __init__(self, pool: Any, **options: Any) -> None:
            copy = pool._replace(pixels=pool.pixels.clone(), read_ahead=None)
            self.both = [PatchSampler(each, **options) for each in (pool, copy)]
            if on_disk:
                where = ctypes.c_void_p(pool.pixels.data_ptr()), ctypes.c_size_t(pool.pixels.nbytes)
                if ctypes.CDLL(None).madvise(*where, MADV_PAGEOUT):
                    raise OSError("The mapped pages cannot be dropped.")

        def seek(self, step: int) -> None:
            times.append(time.perf_counter())
            self.current = self.both[step // ROUND % 2].current
            self.both[step // ROUND % 2].seek(step)

    with patch("cycletrain.training.build.samplers.PatchSampler", TakingTurns):
        train_here(folder, *words, f"steps={16 * ROUND + 1}", "gradients_every=null")
    rounds = np.diff(times[::ROUND])
    return float(np.median(rounds[0::2] / rounds[1::2]))


def data(work: Path) -> None:
    print("| Images | Cache | First start | Second start | Own memory | A step: mapped | From disk |")
    for name, (count, width, height) in FOLDERS.items():
        folder = work / "data"
        (folder / "hr").mkdir(parents=True)
        for number in range(count):  # Links save the disk, and each is decoded as a file of its own.
            path = folder / f"hr/{number:04}.png"
            path.hardlink_to(path.with_stem(f"{number % 8:04}")) if number >= 8 else photo(
                width, height, number
            ).save(path)
        words = [
            f"data.hr={folder / 'hr'}",
            f"data.cache_dir={folder / 'cache'}",
            "data.memory_gb=0",
            "data.hold_out=files",  # Or the copies of the held-out images would be left out.
            "color=rgb",
        ]
        runs = [
            watch(
                "train",
                *words,
                "steps=50",
                "wandb.mode=disabled",
                f"run_dir={run}",
                started=run / "config.yaml",
            )
            for run in (folder / "first", folder / "second")
        ]
        size = sum(path.stat().st_size for path in folder.glob("cache/*")) / 1e9
        own = max(own for _, samples in runs for own, _ in samples)
        ratios = " | ".join(f"{mapped_over_memory(folder, words, cold):.2f}x" for cold in (False, True))
        starts = f"{runs[0][0]:.0f} s | {runs[1][0]:.1f} s"
        print(f"| {name} | {size:.1f} GB | {starts} | {own:.0f} MB | {ratios} |", flush=True)
        shutil.rmtree(folder)


def long_run(work: Path) -> None:
    small = ("generator.width=8", "generator.depth=1", "degenerator.width=8", "batch_size=2", "patch_size=12")
    _, samples = watch(
        "train", *small, "steps=20000", "compile=false", "wandb.mode=offline", f"run_dir={work / 'long'}"
    )
    fifths = np.array_split(np.array(samples)[:, 0], 5)
    print(
        "Own MB in each fifth of 20,000 steps:", *(f"{np.median(fifth):.0f}" for fifth in fifths), flush=True
    )


def upscale(work: Path) -> None:
    print("| Generator | Output megapixels | Seconds | Peak MB, mapped libraries included |")
    models = {
        "small": ["generator=small"],
        "compact": ["generator=compact"],
        "rrdb, 1 deep": ["generator=rrdb", "generator.depth=1"],
    }
    for name, words in models.items():
        run = Path(tempfile.mkdtemp(dir=work))
        train_here(
            work,
            *words,
            "steps=1",
            "batch_size=1",
            "color=rgb" if name != "small" else "color=luma",
            f"run_dir={run}",
        )
        for side in {"small": (500, 1000, 2000), "compact": (500, 1000)}.get(name, (1000,)):
            photo(side * 3 // 2, side).save(work / "in.png")
            seconds, samples = watch("upscale", run, work / "in.png", work / "out.png")
            print(f"| {name} | {24 * side**2 / 1e6:.0f} | {seconds:.1f} | {samples[-1][1]:.0f} |", flush=True)


def measuring(work: Path) -> None:
    print("| Recipe | compile | A measurement costs this many steps | Share of a run, at 500 |")
    call = StepRunner.__call__
    for recipe, compiled in [
        ("round_trip", True),
        *((name, False) for name in ("round_trip", "supervised", "few_pairs", "unpaired", "adversarial")),
    ]:
        times: dict[bool, list[float]] = defaultdict(list)

        def timed(stepper: StepRunner, step: int, times: dict[bool, list[float]] = times) -> None:
            began = time.perf_counter()
            call(stepper, step)
            if step:
                times[stepper.gradients.is_due(step)].append(time.perf_counter() - began)

        with patch.object(StepRunner, "__call__", timed):
            train_here(
                work,
                f"recipe={recipe}",
                "color=luma",
                f"compile={compiled}",
                "steps=100",
                "gradients_every=16",
            )
        extra = median(times[True]) / fmean(times[False]) - 1
        print(f"| {recipe} | {compiled} | {extra:.1f} | {extra / 500:.1%} |", flush=True)


def guarding(work: Path) -> None:
    """The guard's time over the rest of the compiled step's, in the same run, at the default sizes."""
    print("| Recipe | Step, ms | Guard, ms | Share |\n|---|--:|--:|--:|")
    for recipe in ("cycle", "supervised"):
        steps, guards = list[float](), list[float]()
        with (
            patch.object(StepRunner, "__call__", timed(StepRunner.__call__, steps)),
            patch.object(Guard, "change", timed(Guard.change, guards)),
        ):
            train_here(work, f"recipe={recipe}", "compile=true", "steps=100", "gradients_every=null")
        guard = median(guards)
        step = median(steps) - guard
        print(f"| {recipe} | {1e3 * step:.2f} | {1e3 * guard:.2f} | {guard / step:.2%} |", flush=True)


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - started)
        return result

    return call


PARTS: dict[str, Callable[[Path], None]] = {
    "data": data,
    "long": long_run,
    "upscale": upscale,
    "measuring": measuring,
    "guarding": guarding,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[part](Path(temporary))
