"""What the recipes score with their defaults, on three kinds of LR. It prints tables of docs/measurements.md.

`cycle` puts that recipe beside `supervised`, at equal steps. `time` does so at equal time, and with the
baseline given the same pixel loss and flips. `combinations` puts all that the docs recommend beside bicubic,
and the exit status is 1 if any of them loses.

DATA holds T91/HR, Set14/HR and cameras/<camera>/{train,test}/{HR,LR}. Finished runs in WORK are reused, so
the script can be stopped and started again.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

from compare_recipes import Row, train
from PIL import Image

from cycletrain.images.read import read_image
from cycletrain.images.resize import bicubic_down

CAMERA_SCALE = 4
# The generator's terms in `cycle` that need no degenerator, and the turns that they are computed under.
SAME_LOSSES = (
    "data.flip=true",
    "losses.generator.dssim.weight=2.1",
    "+losses.generator.rmse={weight:4.0,loss:{_target_:cycletrain.losses.RMSE}}",
)


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.work = arguments.data.absolute(), arguments.work.absolute()
        self.steps, self.seeds, self.jobs = arguments.steps, arguments.seeds, arguments.jobs
        self.camera, self.overrides = arguments.camera, arguments.overrides
        self.kinds = arguments.lr or [self.camera, "realesrgan", "bicubic"]

    def row(self, lr: str, scale: int, color: str, seed: int, name: str, *words: str) -> Row:
        """`lr` is bicubic, a degradation, or the camera. The test images are scored once, at the end."""
        if lr == self.camera:
            folders = {
                f"data.{prefix}{side.lower()}": self.camera_folder(split, side, scale)
                for (prefix, split), side in product((("", "train"), ("val_", "test")), ("HR", "LR"))
            }
            data = [f"{key}={folder}" for key, folder in folders.items()]
        else:
            data = [f"data.hr={self.data}/T91/HR", f"data.val_hr={self.data}/Set14/HR"]
            data += [f"degradation={lr}"] * (lr != "bicubic")
        sizes = f"scale={scale}", f"color={color}", f"seed={seed}", f"steps={self.steps}", "batch_size=8"
        run = self.work / f"{self.steps}-steps" / f"{lr}-x{scale}-{color}-{name}-{seed}"
        return Row(lr, name, run, (*data, *sizes, "gradients_every=null", *self.overrides, *words))

    def camera_folder(self, split: str, side: str, scale: int) -> Path:
        """For x2, the real LR stays as it is, and its HR is shrunk."""
        source = self.data / "cameras" / self.camera / split / side
        if side == "LR" or scale == CAMERA_SCALE:
            return source
        folder = self.work / "data" / f"{self.camera}-{split}-x{scale}"
        folder.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if not (folder / path.name).exists():
                Image.fromarray(bicubic_down(read_image(path), CAMERA_SCALE // scale)).save(
                    folder / path.name
                )
        return folder

    def summaries(self, rows: Iterable[Row]) -> list[dict[str, float]]:
        rows = list(rows)
        if waiting := [row for row in rows if not (row.run / "done").exists()]:
            with ProcessPoolExecutor(self.jobs, get_context("spawn")) as pool:
                list(pool.map(train, waiting))
        return [json.loads((row.run / "summary.json").read_text()) for row in rows]

    def seeded(self, lr: str, scale: int, color: str, name: str, *words: str) -> list[Row]:
        return [self.row(lr, scale, color, seed, name, *words) for seed in self.seeds]

    def means(self, rows: Iterable[Row]) -> dict[str, float]:
        found = self.summaries(rows)
        names = "psnr", "ssim", "bicubic_psnr", "steps_per_second"
        return {name: fmean(summary[name] for summary in found) for name in names}

    def cycle_table(self) -> bool:
        cells = list(product(self.kinds, (4, 2), ("luma", "rgb")))
        rows = {
            cell: [self.seeded(*cell, name, f"recipe={name}") for name in ("supervised", "cycle")]
            for cell in cells
        }
        self.summaries(row for both in rows.values() for seeded in both for row in seeded)
        lines = []
        for (lr, scale, color), both in rows.items():
            plain, cycle = map(self.means, both)
            scores = f"{cycle['bicubic_psnr']:.2f}", _scores(plain), _scores(cycle), _gain(cycle, plain)
            lines.append([lr, f"x{scale}", color, *scores])
        _print_table(["LR", "Scale", "Colour", "Bicubic", "`supervised`", "`cycle`", "Gain"], lines)
        return True

    def time_table(self) -> bool:
        lines = []
        for lr in self.kinds:
            cell = lr, 4, "luma"
            plain, cycle = (
                self.means(self.seeded(*cell, name, f"recipe={name}")) for name in ("supervised", "cycle")
            )
            ratio = round(plain["steps_per_second"] / cycle["steps_per_second"], 1)
            longer = self.seeded(*cell, "longer", "recipe=supervised", f"steps={round(ratio * self.steps)}")
            alike = self.seeded(*cell, "alike", "recipe=supervised", *SAME_LOSSES)
            self.summaries(longer + alike)
            lines.append([lr, f"{ratio}x", _gain(cycle, self.means(longer)), _gain(cycle, self.means(alike))])
        _print_table(
            ["LR", "A step takes", "Gain at equal time", "Gain over the same losses and flips"], lines
        )
        return True

    def combinations_table(self) -> bool:
        kinds, seed = (self.camera, "bicubic", "classic", "realesrgan"), self.seeds[0]

        def row(lr: str, recipe: str, *words: str, start: Row | None = None) -> Row:
            name, words = (
                f"{recipe}-tuned" if start else recipe,
                (*words, *([f"init_from={start.run}"] if start else ())),
            )
            return self.row(lr, 4, "luma" if recipe == "round_trip" else "rgb", seed, name, *words)

        smooth = {lr: row(lr, "supervised", "recipe=supervised") for lr in kinds}
        self.summaries(smooth.values())  # First, because others start from them.
        t91 = f"{self.data}/T91/HR"
        recommended: dict[str, tuple[Sequence[str], Sequence[str]]] = {
            **dict.fromkeys(("cycle", "supervised", "dual"), (kinds, ())),
            "few_pairs": ([self.camera], [f"data.extra_hr={t91}"]),
            "unpaired": ([self.camera], [f"data.hr={t91}"]),
        }
        table = {"`round_trip`": [row("bicubic", "round_trip", "recipe=round_trip")]}
        for recipe, (suited, words) in recommended.items():
            for label, start in ((f"`{recipe}`", None), (f"`{recipe}`, `init_from`", smooth["bicubic"])):
                table[label] = [row(lr, recipe, f"recipe={recipe}", *words, start=start) for lr in suited]
        for name, word in (("texture_cpu", "experiment=texture_cpu"), ("adversarial", "recipe=adversarial")):
            table[f"`{name}`, `init_from`"] = [row(lr, name, word, start=smooth[lr]) for lr in kinds]
        self.summaries(run for runs in table.values() for run in runs)

        lines, lost = [], False
        for label, runs in table.items():
            cells = dict.fromkeys(kinds, "")
            for run, found in zip(runs, self.summaries(runs), strict=True):
                if "texture" in found:
                    wins = found["texture"] < found["bicubic_texture"]
                    cell = f"{found['texture'] / found['bicubic_texture']:.2f}x"
                else:
                    wins = found["psnr"] > found["bicubic_psnr"]
                    cell = f"{found['psnr'] - found['bicubic_psnr']:+.2f} dB"
                cells[str(run.camera)], lost = cell + " **loses**" * (not wins), lost or not wins
            lines.append([label, *cells.values()])
        _print_table(["Over bicubic", *kinds], lines)
        return not lost


def _scores(found: dict[str, float]) -> str:
    return f"{found['psnr']:.2f} / {found['ssim']:.4f}"


def _gain(ours: dict[str, float], theirs: dict[str, float]) -> str:
    return f"{ours['psnr'] - theirs['psnr']:+z.2f} / {ours['ssim'] - theirs['ssim']:+z.4f}"


def _print_table(headings: list[str], lines: list[list[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def main() -> int:
    tables = {"cycle": Study.cycle_table, "time": Study.time_table, "combinations": Study.combinations_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="for every run; use a new WORK")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--camera", default="canon")
    parser.add_argument("--lr", nargs="+", help="for cycle and time: the camera, realesrgan or bicubic")
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="combinations takes the first"
    )
    parser.add_argument("--steps", type=int, default=1000, help="of batch 8")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of one thread each")
    arguments = parser.parse_intermixed_args()
    study = Study(arguments)
    passed = [tables[name](study) for name in arguments.tables]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
