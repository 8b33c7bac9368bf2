#!/usr/bin/env python
"""Time whole commands, in turns: a start beside the bare imports, and a sweep in parallel and in series."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

TRAIN = ("-m", "cycletrain", "train")
SWEEP = (*TRAIN, "-m", "seed=0,1,2,3", "run_dir=sweep", "wandb.mode=offline")


def seconds(*words: str) -> tuple[float, float]:
    """On the clock, and of the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
        ended, after = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    return ended - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report(title: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [ours / theirs for ours, theirs in pairs]
    ours, theirs = map(median, zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {ours:.1f} s over {theirs:.1f} s, {median(ratios):.2f}x ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("start", "sweep"))
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    commands: tuple[tuple[str, ...], ...]
    if arguments.what == "start":
        commands = (*TRAIN, "steps=1", *arguments.overrides), ("-c", "import lightning, wandb")
        title, clock = "CPU time of one step, over the imports'", 1
    else:
        commands = (*SWEEP, "hydra/launcher=joblib", *arguments.overrides), (*SWEEP, *arguments.overrides)
        title, clock = "Four jobs under joblib, over in series", 0
    first, second = commands
    report(title, [(seconds(*first)[clock], seconds(*second)[clock]) for _ in range(arguments.rounds)])


if __name__ == "__main__":
    main()
