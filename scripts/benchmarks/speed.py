#!/usr/bin/env python
"""Time whole training steps: cycletrain beside a plain port, BasicSR and the step's convolutions alone.

Each contender has a process of its own, and they take turns, so that a ratio holds when the machine's speed
drifts. docs/measurements.md describes the contenders, and has the results.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contenders import WORKLOADS, Job, serve

_MATCHES = {
    "cycle": ("cycle", "port", "floor"),
    "supervised": ("supervised", "basicsr"),
    "doctor": ("port", "watched"),
    "own": ("cycle", "accelerate", "sharing"),
}
_NAMES = {
    "cycle": "cycletrain `round_trip`",
    "port": "Plain port",
    "sharing": "Plain port that shares its forward",
    "accelerate": "An Updater loop under `accelerate`",
    "floor": "Convolutions alone",
    "supervised": "cycletrain `supervised`",
    "basicsr": "BasicSR",
    "watched": "Plain port, under the doctor",
}


@dataclass
class Result:
    connection: Connection
    seconds: list[float] = field(default_factory=list)
    """Per step, in each round."""
    megabytes: float = 0.0
    path: str = ""

    def run(self, steps: int) -> float:
        self.connection.send(steps)
        seconds, self.megabytes, self.path = self.connection.recv()
        return seconds / steps


def match(jobs: list[Job], rounds: int, seconds: float) -> dict[str, Result]:
    context = multiprocessing.get_context("spawn")
    results, processes, steps = {}, [], {}
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(job, theirs)))
            processes[-1].start()
            theirs.close()
            results[job.contender] = Result(ours)
        # They load their libraries together, and warm up alone, because cuDNN chooses by timing.
        for result in results.values():
            result.connection.recv()
        for name, result in results.items():
            result.connection.send("go")
            steps[name] = math.ceil(seconds / result.connection.recv())
        for _ in range(rounds):
            for name, result in results.items():
                result.seconds.append(result.run(steps[name]))
    except EOFError:
        sys.exit("A contender failed; its error is above.")
    finally:
        for result in results.values():
            result.connection.close()
        for process in processes:
            process.join()
    return results


@dataclass(frozen=True)
class Row:
    generator: str
    contender: str
    milliseconds: float
    megabytes: float
    path: str
    ratio: float
    """The median of its time over the first contender's. For the floor, the other way round."""
    lowest: float
    highest: float

    def line(self, first: bool) -> str:
        floor, spread = (
            self.contender == "floor",
            f"{self.ratio:.2f}x ({self.lowest:.2f} to {self.highest:.2f})",
        )
        verdict = self.path if first else f"{'we take' if floor else 'takes'} {spread}"
        memory = "" if floor else f"{self.megabytes:,.0f}"
        cells = self.generator, _NAMES[self.contender], f"{self.milliseconds:,.2f}", memory, verdict
        return f"| {' | '.join(cells)} |"


def rows(generator: str, results: dict[str, Result]) -> Iterator[Row]:
    ours = next(iter(results.values()))
    for name, result in results.items():
        ratios = [theirs / own for theirs, own in zip(result.seconds, ours.seconds, strict=True)]
        if name == "floor":
            ratios = [1 / ratio for ratio in ratios]
        spread = statistics.median(ratios), min(ratios), max(ratios)
        yield Row(
            generator, name, 1e3 * statistics.median(result.seconds), result.megabytes, result.path, *spread
        )


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, fp16"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {torch.get_num_threads()} threads, fp32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generators", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--matches", nargs="+", choices=list(_MATCHES), default=["cycle", "supervised"])
    parser.add_argument("--uncompiled", nargs="*", choices=list(WORKLOADS), default=[], metavar="GENERATOR")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least length of a turn")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--patch-size", type=int, help="in place of each generator's own")
    parser.add_argument("--contenders", nargs="+", choices=list(_NAMES), default=list(_NAMES))
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the rows there too")
    arguments = parser.parse_args()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    missing = set() if importlib.util.find_spec("basicsr") else {"basicsr"}
    if missing and "supervised" in arguments.matches:
        print("BasicSR is not installed, so it is left out. Install '.[benchmark]'.", file=sys.stderr)
    print(f"{hardware()}, torch {torch.__version__}, x4, batch {arguments.batch_size}\n")
    print("| Generator | Step | ms | Peak MB | Ratio: median (range) |\n|---|---|--:|--:|---|", flush=True)
    found: list[Row] = []
    for generator in arguments.generators:
        sizes = arguments.batch_size, generator not in arguments.uncompiled, arguments.patch_size
        for chosen in arguments.matches:
            names = [name for name in _MATCHES[chosen] if name in set(arguments.contenders) - missing]
            jobs = [Job(name, generator, *sizes) for name in names]
            for row in rows(generator, match(jobs, arguments.rounds, arguments.seconds)) if jobs else ():
                print(row.line(row.contender == names[0]), flush=True)
                found.append(row)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(row) for row in found], indent=2))


if __name__ == "__main__":
    main()
