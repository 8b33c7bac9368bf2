"""What each way of training scores on real cameras, at x4. It prints the tables of docs/measurements.md.

DATA holds T91/HR, and cameras/<camera>/{train,test}/{HR,LR}. Each seed draws its own two pairs. Finished runs
in WORK are reused, so the script can be stopped and started again.
"""

import argparse
import io
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import numpy as np
from compare_recipes import BEST_LOSS, Row, train
from PIL import Image, ImageDraw

from cycletrain import Model
from cycletrain.data.folders import read_pairs
from cycletrain.evaluation.linear import linear_scores, sums_of
from cycletrain.evaluation.pairs import Pairs
from cycletrain.evaluation.protocol import mean_score
from cycletrain.images.resize import bicubic_up
from cycletrain.inference.evaluate import evaluate, means
from cycletrain.inference.opening import OpenedModel

SCALE = 4
ASSUMING, TWO = "`supervised` on T91, assuming bicubic", "`few_pairs`, two pairs"
JPEG = "-jpeg"
QUALITY = 50


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.work = arguments.data.absolute(), arguments.work.absolute()
        self.steps, self.overrides, self.tuning = arguments.steps, arguments.overrides, arguments.tuning

    def folder(self, camera: str, split: str, side: str) -> Path:
        """A camera named like canon-jpeg is that one, with its LR saved as JPEG and then as PNG."""
        source = self.data / "cameras" / camera.removesuffix(JPEG) / split / side
        if side == "HR" or not camera.endswith(JPEG):
            return source
        folder = self.work / "data" / f"{camera}-{split}"
        folder.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if not (folder / path.name).exists():
                Image.open(path).convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=QUALITY)
                Image.open(buffer).save(folder / path.name)
        return folder

    def part(self, camera: str, seed: int, part: slice) -> list[Path]:
        """HR and LR folders with part of one shuffle of the training pairs."""
        folders = [
            self.work / "data" / f"{camera}-{seed}-{part.start}-{part.stop}" / each for each in ("HR", "LR")
        ]
        for folder in folders:
            files = sorted(self.folder(camera, "train", folder.name).iterdir())
            folder.mkdir(parents=True, exist_ok=True)
            for index in np.random.default_rng(seed).permutation(len(files))[part]:
                if not (folder / files[index].name).exists():
                    shutil.copy(files[index], folder)
        return folders

    def splits(self, camera: str, seed: int, two: bool) -> tuple[list[Path], list[Path]]:
        """What to train on, and to score on. Tuning stays inside `train`."""
        if self.tuning:
            edge = 2 if two else 2 * len(list(self.folder(camera, "train", "HR").iterdir())) // 3
            return self.part(camera, seed, slice(edge)), self.part(camera, seed, slice(edge, None))
        tested = [self.folder(camera, "test", side) for side in ("HR", "LR")]
        return self.part(camera, seed, slice(2 if two else None)), tested

    def rows(self, camera: str, seed: int) -> Iterator[Row]:
        t91 = self.data / "T91/HR"
        two, every = (
            [f"data.hr={hr}", f"data.lr={lr}"]
            for (hr, lr), _ in (self.splits(camera, seed, n) for n in (True, False))
        )
        few, unpaired = (
            ("recipe=few_pairs", f"data.extra_hr={t91}"),
            ("recipe=unpaired", f"data.hr={t91}", every[1]),
        )
        runs = {
            ASSUMING: ("bicubic", *BEST_LOSS, f"data.hr={t91}"),
            "`unpaired`": (f"{camera}-unpaired", *unpaired, *self.overrides),
            TWO: (f"{camera}-two", *few, *two, *self.overrides),
            "`supervised`, all pairs": (f"{camera}-supervised", *BEST_LOSS, *every),
            "`few_pairs`, all pairs": (f"{camera}-all", *few, *every, *self.overrides),
        }
        if camera.endswith(JPEG):
            blind = (f"{camera}-blind", *few, *two, *self.overrides, "calibration.jpeg=null")
            runs = {ASSUMING: runs[ASSUMING], f"{TWO}, `calibration.jpeg=null`": blind, TWO: runs[TWO]}
        # Any validation folder will do: it stops pixels being held out, and chooses nothing.
        val_hr, val_lr = self.part(camera, 0, slice(1))
        common = (
            f"seed={seed}",
            f"steps={self.steps}",
            "color=luma",
            f"data.val_hr={val_hr}",
            f"data.val_lr={val_lr}",
        )
        for label, (name, *words) in runs.items():
            yield Row(camera, label, self.work / "runs" / f"{name}-{seed}", (*common, *words))

    def scores(self, camera: str, seed: int) -> Iterator[tuple[str, float]]:
        def of(model: str, two: bool) -> float:
            hr, lr = self.splits(camera, seed, two)[1]
            return means(evaluate(OpenedModel(model, SCALE, trust=False), hr, lr))["psnr"]

        yield "Bicubic interpolation", of("bicubic", True)
        for two, label in ((True, "two pairs"), (False, "all pairs")):
            fitted, scored = (read_pairs(hr, lr, SCALE)[0] for hr, lr in self.splits(camera, seed, two))
            sums = [sums_of(pair, SCALE) for pair in fitted]
            yield f"The linear filter, {label}", mean_score(linear_scores(Pairs.of(scored), sums, SCALE)).psnr
        for row in self.rows(camera, seed):
            yield row.label, of(str(row.run), "all pairs" not in row.label)

    def draw(self, path: Path, camera: str, seed: int, names: list[str]) -> None:
        """The middles of some test pairs."""
        runs = {row.label: Model(row.run) for row in self.rows(camera, seed) if row.label in (ASSUMING, TWO)}
        hr_dir, lr_dir = self.splits(camera, seed, True)[1]
        pairs = {each.name: each for each in read_pairs(hr_dir, lr_dir, SCALE)[0]}
        titles = (
            "Bicubic interpolation",
            "Trained on bicubic LR",
            "few_pairs, on two pairs",
            "The zoomed-in photo",
        )
        sheet = Image.new("RGB", (4 * 244 - 4, 18 + 244 * len(names) - 4), "white")
        for row, name in enumerate(names):
            lr, hr = pairs[name].lr, pairs[name].hr
            for column, pixels in enumerate(
                [bicubic_up(lr, SCALE), *(each.upscale(lr) for each in runs.values()), hr]
            ):
                top, left = ((side - 240) // 2 for side in hr.shape[:2])
                sheet.paste(
                    Image.fromarray(pixels[top : top + 240, left : left + 240]),
                    (244 * column, 18 + 244 * row),
                )
                ImageDraw.Draw(sheet).text((244 * column + 2, 3), titles[column], fill="black")
        sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="for few_pairs and unpaired")
    parser.add_argument("--cameras", nargs="+", default=["canon", "sony", f"canon{JPEG}"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of one thread each")
    parser.add_argument("--tuning", action="store_true", help="score on other training pairs, not on test")
    parser.add_argument("--picture", nargs="+", metavar="NAME", help="draw these of the first camera's pairs")
    arguments = parser.parse_intermixed_args()
    arguments.work /= "-".join(
        [f"{arguments.steps}-steps", *["tuning"] * arguments.tuning, *arguments.overrides]
    ).replace("=", "-")
    study, cameras, seeds = Study(arguments), arguments.cameras, arguments.seeds
    rows = {row.run: row for camera in cameras for seed in seeds for row in study.rows(camera, seed)}
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        list(pool.map(train, rows.values()))
    print("Scoring", file=sys.stderr)

    table: dict[str, dict[str, str]] = {}
    for camera in cameras:
        for found in zip(*(study.scores(camera, seed) for seed in seeds), strict=True):
            values = [value for _, value in found]
            spread = f" ({min(values):.2f} to {max(values):.2f})" * (max(values) - min(values) > 0.005)
            table.setdefault(found[0][0], {})[camera] = f"{fmean(values):.2f}{spread}"
    print(f"| PSNR, dB | {' | '.join(cameras)} |\n{'|---' * (len(cameras) + 1)}|")
    for label, cells in table.items():
        print(f"| {label} | {' | '.join(cells.get(camera, '') for camera in cameras)} |")
    if arguments.picture:
        study.draw(arguments.work / "before-after.png", cameras[0], seeds[0], arguments.picture)


if __name__ == "__main__":
    main()
