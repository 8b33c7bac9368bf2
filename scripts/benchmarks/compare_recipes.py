"""What each recipe buys, at x4, with one generator and equal steps. See docs/measurements.md.

DATA holds T91/HR, Set5/HR and Set14/HR. Finished runs in WORK are reused, so the script can be stopped and
started again. The `adversarial` table needs the `perceptual` extra and transformers.
"""

import argparse
import contextlib
import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from compare_recipes_cameras import CAMERAS, photograph
from compare_recipes_distances import perceptual_distances

from cycletrain.cli.main import main as cycletrain
from cycletrain.inference.evaluate import evaluate, means
from cycletrain.inference.opening import OpenedModel

# Charbonnier alone, which beat the other losses on images held out from T91.
BEST_LOSS = (
    "recipe=supervised",
    "losses.generator.charbonnier={weight:1.0,loss:{epsilon:0.02}}",
    "losses.generator.dssim.weight=0",
    "losses.generator.identity.weight=0",
)
TABLES = ("few_pairs", "unpaired", "bicubic", "adversarial")
BASELINE = "`supervised` on bicubic LR"


@dataclass(frozen=True)
class Row:
    camera: str | None
    """Whose LR it is scored on. None is bicubic."""
    label: str
    run: Path
    words: tuple[str, ...]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.work = arguments.data.absolute(), arguments.work.absolute()
        self.steps, self.tests, self.cameras = arguments.steps, arguments.tests, arguments.cameras
        self.hr = self.data / "T91/HR"

    def rows(self, table: str, seed: int) -> Iterator[Row]:
        def row(camera: str | None, label: str, name: str, *words: str) -> Row:
            # Any validation folder will do: it stops images being held out, and chooses nothing.
            common = (
                f"seed={seed}",
                f"steps={self.steps}",
                "color=luma",
                f"data.val_hr={self.subset(self.hr, 0, slice(1))}",
                *(
                    [f"data.val_lr={self.subset(self.lr('T91', camera), 0, slice(1))}"]
                    if camera and label != BASELINE
                    else []
                ),
            )
            return Row(camera, label, self.work / "runs" / f"{name}-{seed}", (*common, *words))

        def baseline(camera: str | None) -> Row:
            return row(camera, BASELINE, "bicubic", *BEST_LOSS, f"data.hr={self.hr}")

        words: tuple[str, ...]
        if table in ("bicubic", "adversarial"):
            yield baseline(None)
        if table == "bicubic":
            for recipe in ("round_trip", "dual"):
                yield row(None, f"`{recipe}`", recipe, f"recipe={recipe}", f"data.hr={self.hr}")
        if table == "adversarial":
            words = ("recipe=adversarial", f"data.hr={self.hr}", f"init_from={baseline(None).run}")
            words += (f"steps={self.steps // 4}",)
            words += ("losses.generator.texture.weight=0",)
            label = "Then `adversarial`, with `perceptual` for `texture`"
            yield row(None, label, "adversarial", *words, "losses.generator.perceptual.weight=1")
            yield row(None, "With neither", "critic", *words)
        for camera in self.cameras[: {"few_pairs": None, "unpaired": 2}.get(table, 0)]:
            lr = self.lr("T91", camera)
            yield baseline(camera)
            if table == "few_pairs":
                two = [
                    f"data.{side}={self.subset(path, seed, slice(2))}"
                    for side, path in (("hr", self.hr), ("lr", lr))
                ]
                yield row(camera, "`supervised` on 2 pairs", f"{camera}-two", *BEST_LOSS, *two)
                words = ("recipe=few_pairs", *two, f"data.extra_hr={self.hr}")
                yield row(camera, "`few_pairs` on 2 pairs", f"{camera}-few", *words)
                words = (*BEST_LOSS, f"data.hr={self.hr}", f"data.lr={lr}")
                yield row(camera, "`supervised` on all 91 pairs", f"{camera}-all", *words)
            else:
                halves = (
                    self.subset(self.hr, seed, slice(0, None, 2)),
                    self.subset(lr, seed, slice(1, None, 2)),
                )
                words = ("recipe=unpaired", f"data.hr={halves[0]}", f"data.lr={halves[1]}")
                yield row(camera, "`unpaired`", f"{camera}-unpaired", *words)

    def lr(self, images: str, camera: str) -> Path:
        folder = self.work / "data" / f"{images}-{camera}"
        if not folder.exists():
            photograph(self.data / images / "HR", folder, camera)
        return folder

    def subset(self, folder: Path, seed: int, part: slice) -> Path:
        """Part of one shuffle per seed, which is the same for HR and LR."""
        chosen = self.work / "data" / f"{folder.name}-{seed}-{part.start}-{part.stop}"
        files = sorted(folder.iterdir(), key=lambda path: path.stem)
        chosen.mkdir(parents=True, exist_ok=True)
        for index in np.random.default_rng(seed).permutation(len(files))[part]:
            if not (chosen / files[index].name).exists():
                shutil.copy(files[index], chosen)
        return chosen

    def scores(self, table: str, row: Row) -> dict[str, float]:
        saved = row.run / f"scores-{table == 'adversarial'}-{row.camera}-{'-'.join(self.tests)}.json"
        if not saved.exists():
            found = {}
            for images in self.tests:
                hr, lr = self.data / images / "HR", self.lr(images, row.camera) if row.camera else None
                score = means(evaluate(OpenedModel(row.run, None, trust=False), hr, lr))
                found[f"{images} PSNR"] = score["psnr"]
                others = (
                    perceptual_distances(row.run, hr) if table == "adversarial" else {"SSIM": score["ssim"]}
                )
                found |= {f"{images} {name}": value for name, value in others.items()}
            saved.write_text(json.dumps(found))
        return json.loads(saved.read_text())


def train(row: Row) -> None:
    torch.set_num_threads(1)
    done = row.run / "done"
    if not done.exists():
        shutil.rmtree(row.run, ignore_errors=True)
        row.run.parent.mkdir(parents=True, exist_ok=True)
        words = ["train", f"run_dir={row.run}", "wandb.mode=disabled", "validate_every=100000", *row.words]
        log = row.run.with_suffix(".log")
        with log.open("w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
            if cycletrain(words):
                raise RuntimeError(f"The run failed. See {log}.")
        done.touch()


def print_table(study: Study, table: str, seeds: list[int]) -> None:
    """Means over the seeds, with the lowest and highest PSNR."""
    lines = []
    for rows in zip(*(study.rows(table, seed) for seed in seeds), strict=True):
        scores = [study.scores(table, row) for row in rows]
        cells = {"LR": CAMERAS[rows[0].camera].label} if rows[0].camera else {}
        cells["Trained by"] = rows[0].label
        for name in scores[0]:
            values = [each[name] for each in scores]
            spread = f"{fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})"
            cells[name] = spread if name.endswith("PSNR") else f"{fmean(values):.4f}"
        lines.append("| " + " | ".join(cells.values()) + " |")
    print(f"\n{table}\n\n| {' | '.join(cells)} |", "|---" * len(cells) + "|", *lines, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument(
        "--cameras", nargs="+", choices=CAMERAS, default=list(CAMERAS), help="unpaired takes two"
    )
    parser.add_argument("--tests", nargs="+", default=["Set5", "Set14"], help="folders of DATA to score on")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of one thread each")
    arguments = parser.parse_args()
    arguments.work /= f"{arguments.steps}-steps"
    study = Study(arguments)
    torch.set_num_threads(arguments.jobs)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for table in arguments.tables:
            rows = {row.run: row for seed in arguments.seeds for row in study.rows(table, seed)}.values()
            # The baselines go first, because other runs start from them.
            for first in (True, False):
                list(pool.map(train, [row for row in rows if (row.label == BASELINE) == first]))
            print_table(study, table, arguments.seeds)


if __name__ == "__main__":
    main()
