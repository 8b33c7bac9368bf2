#!/usr/bin/env python
"""Time whole training steps: cycletrain beside a plain port, BasicSR and the step's convolutions alone.

Each contender has a process of its own, and they take turns, so that a ratio holds when the machine's speed
drifts. docs/speed.md describes the contenders, and has the results.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from benchmark_contenders import WORKLOADS, Job, serve

_MATCHES = {
    "cycle": ("cycle", "port", "floor"),
    "supervised": ("supervised", "basicsr"),
    "doctor": ("port", "watched"),
}
_NAMES = {
    "cycle": "cycletrain `cycle`",
    "port": "Plain port",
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
            steps[job.contender] = math.ceil(seconds / ours.recv())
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


def rows(generator: str, results: dict[str, Result]) -> list[str]:
    ours = next(iter(results.values()))
    lines = []
    for name, result in results.items():
        ratios = [theirs / own for theirs, own in zip(result.seconds, ours.seconds, strict=True)]
        if name == "floor":
            ratios = [1 / ratio for ratio in ratios]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        verdict = ours.path if result is ours else f"{'we take' if name == 'floor' else 'takes'} {spread}"
        memory = "" if name == "floor" else f"{result.megabytes:,.0f}"
        milliseconds = 1e3 * statistics.median(result.seconds)
        lines.append(f"| {generator} | {_NAMES[name]} | {milliseconds:,.2f} | {memory} | {verdict} |")
    return lines


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, fp16"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {torch.get_num_threads()} threads, fp32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generators", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument(
        "--matches", "--recipes", nargs="+", choices=list(_MATCHES), default=["cycle", "supervised"]
    )
    parser.add_argument("--uncompiled", nargs="*", choices=list(WORKLOADS), default=[], metavar="GENERATOR")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least length of a turn")
    parser.add_argument("--batch-size", type=int, default=16)
    arguments = parser.parse_args()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    missing = set() if importlib.util.find_spec("basicsr") else {"basicsr"}
    if missing and "supervised" in arguments.matches:
        print("BasicSR is not installed, so it is left out. Install '.[benchmark]'.", file=sys.stderr)
    print(f"{hardware()}, torch {torch.__version__}, x4, batch {arguments.batch_size}\n")
    print("| Generator | Step | ms | Peak MB | Ratio: median (range) |\n|---|---|--:|--:|---|", flush=True)
    for generator in arguments.generators:
        compiled = generator not in arguments.uncompiled
        for chosen in arguments.matches:
            names = [name for name in _MATCHES[chosen] if name not in missing]
            jobs = [Job(name, generator, arguments.batch_size, compiled) for name in names]
            print(*rows(generator, match(jobs, arguments.rounds, arguments.seconds)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
