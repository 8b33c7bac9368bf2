#!/usr/bin/env python
"""Print what each bug costs a real run, against the right run of the same seed. See docs/measurements.md."""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

import cycletrain
from cycletrain.bugs.live import LIVE, Struck

SEEDS = range(3)
_ROUND_TRIP = ("recipe=round_trip",)
_GAN = ("recipe=adversarial", "color=luma", "losses.generator.texture.weight=0")
STUDENTS_T = 4.303
"""For a 95% interval from three seeds."""


def scores(words: list[str]) -> tuple[float, float] | str:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = cycletrain.train([*words, f"run_dir={folder}"]).scores
        except Struck as end:
            return str(end).partition(". ")[0].partition(" ")[2].capitalize()
    return found["val/ssim"], found["val/psnr"]


def row(name: str, broken: list[tuple[float, float] | str], right: list[tuple[float, float] | str]) -> str:
    if ends := {each for each in broken if isinstance(each, str)}:
        return f"| `{name}` | | | {'; '.join(sorted(ends))} |"
    cells, measurable = [], False
    for column, digits in enumerate((4, 2)):
        changes = [
            float(ours[column]) - float(theirs[column]) for ours, theirs in zip(broken, right, strict=True)
        ]
        mean, spread = statistics.fmean(changes), statistics.stdev(changes)
        measurable |= abs(mean) > max(STUDENTS_T * spread / len(changes) ** 0.5, 0.5 / 10**digits)
        cells.append(f"{mean:+z.{digits}f} ± {spread:.{digits}f}")
    return f"| `{name}` | {' | '.join(cells)} | {'' if measurable else 'Nothing measurable'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--bugs", nargs="+", choices=LIVE, default=list(LIVE))
    arguments = parser.parse_args()
    common = [
        "steps=250",
        "validate_every=250",
        "gradients_every=null",
        "compile=false",
        "wandb.mode=disabled",
    ]
    common += ["precision=fp32", *arguments.overrides]
    recipes = {name: _GAN if _GAN[0] in LIVE[name].setting else _ROUND_TRIP for name in arguments.bugs}
    runs = {*recipes.values(), *((*words, f"bug={name}") for name, words in recipes.items())}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {
            words: [pool.submit(scores, [*common, *words, f"seed={seed}"]) for seed in SEEDS]
            for words in sorted(runs)
        }
        found = {words: [job.result() for job in each] for words, each in jobs.items()}
    for words in sorted(set(recipes.values())):
        print("Right runs", *words, found[words])
    print("\n| Bug | Change in SSIM | In dB | |\n|---|--:|--:|---|")
    for name, words in recipes.items():
        print(row(name, found[*words, f"bug={name}"], found[words]))


if __name__ == "__main__":
    main()
