"""What experiment=texture_cpu buys: the table, the picture and the curve of docs/measurements.md.

DATA holds T91/HR and BSD200/HR. ALEXNET is a safetensors file of torchvision's AlexNet, which judges by
LPIPS. Finished runs in WORK are reused. It needs the `perceptual` extra and matplotlib.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

import torch
from compare_recipes import Row, train
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from cycletrain import Model
from cycletrain.data.folders import read_pairs
from cycletrain.evaluation.protocol import score
from cycletrain.evaluation.samples import sample_strip
from cycletrain.images.arrays import ImagePair
from cycletrain.images.pixels import to_tensor

KINDS = {"x4": ("scale=4", "color=luma"), "x2": ("scale=2", "color=luma"), "x4-rgb": ("scale=4", "color=rgb")}
NO_CRITIC = "losses.generator.adversarial.share=0"
# The preset was tuned on BSD200's [4::8] and [::16].
TEST = slice(2, None, 8)
# Indexes into the test photos, with the top left corner of a crop.
CROPS = ((0, 110, 170), (1, 170, 336), (20, 150, 170), (24, 40, 60))
SIDE = 144


@cache
def judge(alexnet: Path) -> nn.Module:
    network = import_module("torchvision.models").alexnet()
    state = {
        key.removeprefix("features."): each for key, each in load_file(alexnet).items() if "features" in key
    }
    network.features.load_state_dict(state)
    with patch("torchvision.models.alexnet", lambda **_: SimpleNamespace(features=network.features)):
        return import_module("torchmetrics.image.lpip").LearnedPerceptualImagePatchSimilarity("alex").net


@cache
def photos(data: Path, scale: int) -> list[ImagePair]:
    return read_pairs(data / "BSD200/HR", None, scale)[0][TEST]


@torch.no_grad()
def scores(arguments: argparse.Namespace, run: Path, blend: float | None = None) -> tuple[float, float]:
    """The mean PSNR and LPIPS of the colour pictures that `upscale` writes."""
    saved = run / f"judged-{blend}.json"
    if not saved.exists():
        model, found = Model(run, blend=blend), []
        for pair in photos(arguments.data, model.scale):
            picture, truth = to_tensor(model.upscale(pair.lr), "rgb"), to_tensor(pair.hr, "rgb")
            distance = judge(arguments.alexnet)(picture, truth, normalize=True)
            found.append((score(picture, pair.hr, model.scale).psnr, float(distance)))
        saved.write_text(json.dumps([fmean(column) for column in zip(*found, strict=True)]))
    psnr, lpips = json.loads(saved.read_text())
    return psnr, lpips


def draw_curve(arguments: argparse.Namespace, run: Path) -> None:
    points = {blend: scores(arguments, run, blend) for blend in (0, 0.25, 0.5, 0.75, 0.9, 1)}
    figure, axes = import_module("matplotlib.pyplot").subplots(figsize=(5, 3.2), layout="constrained")
    axes.plot(*zip(*points.values(), strict=True), marker="o")
    for blend, point in points.items():
        axes.annotate(f"{blend:g}", point, (6, -9), textcoords="offset points")
    axes.set(xlabel="PSNR, dB (higher is better)", ylabel="LPIPS (lower is better)", title="By --blend")
    axes.margins(0.1)
    figure.savefig(arguments.work / "texture-curve.png")


def draw_crops(arguments: argparse.Namespace, runs: dict[str, Path]) -> None:
    strips = []
    for index, top, left in CROPS:
        pair = photos(arguments.data, 4)[index]
        panels = {label: Model(run).upscale(pair.lr) for label, run in runs.items()} | {"HR": pair.hr}
        crops = {label: each[top : top + SIDE, left : left + SIDE] for label, each in panels.items()}
        strips.append(sample_strip({label: Image.fromarray(crop) for label, crop in crops.items()}))
    sheet = Image.new("RGB", (strips[0].width, strips[0].height * len(strips)))
    for row, strip in enumerate(strips):
        sheet.paste(strip, (0, row * strip.height))
    sheet.save(arguments.work / "texture.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "alexnet", "work"):
        parser.add_argument(name, metavar=name.upper(), type=lambda text: Path(text).absolute())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="x2 and RGB take the first")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of one thread each")
    arguments = parser.parse_args()

    def row(kind: str, name: str, *words: str) -> Row:
        common = (f"data.hr={arguments.data / 'T91/HR'}", "compile=false", *KINDS[kind])
        return Row(None, kind, arguments.work / f"{name}-{kind}", (*common, *words))

    def textured(kind: str, name: str, seed: int, *words: str) -> Row:
        start = f"init_from={smooth[kind].run}"
        return row(kind, f"{name}-{seed}", "experiment=texture_cpu", start, f"seed={seed}", *words)

    smooth = {kind: row(kind, "smooth", "recipe=supervised", "steps=2000") for kind in KINDS}
    full = [textured("x4", "texture", seed) for seed in arguments.seeds]
    ablated = [textured("x4", "no-critic", seed, NO_CRITIC) for seed in arguments.seeds]
    others = [textured(kind, "texture", arguments.seeds[0]) for kind in list(KINDS)[1:]]
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        list(pool.map(train, smooth.values()))
        list(pool.map(train, full + others + ablated))
    for each in [*smooth.values(), *full, *ablated, *others]:
        (psnr, lpips), before = scores(arguments, each.run), scores(arguments, smooth[each.label].run)
        change = f"{psnr - before[0]:+.2f} dB, {lpips / before[1]:.3f}x"
        print(f"{each.run.name:20} PSNR {psnr:.2f}  LPIPS {lpips:.3f}  {change}", flush=True)
    draw_curve(arguments, full[0].run)
    draw_crops(arguments, {"smooth": smooth["x4"].run, "no critic": ablated[0].run, "texture": full[0].run})


if __name__ == "__main__":
    main()
