"""Score a model on a folder of HR images: PSNR and SSIM on luma, as papers do, and perceptual scores."""

import argparse
import json
from pathlib import Path

from cycletrain.cli.arguments import add_blend, add_model
from cycletrain.config.monitor import ON_VGG, PERCEPTUAL
from cycletrain.errors import Refusal, nearest

_METRICS = ("psnr", "ssim", *PERCEPTUAL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("hr_dir", metavar="HR_DIR", type=Path, help="the true images")
    parser.add_argument("--lr", metavar="DIR", type=Path, help="their LR partners (default: made by bicubic)")
    parser.add_argument("--metrics", metavar="NAMES", default="", help="add any of lpips,dists,texture")
    parser.add_argument(
        "--perceptual-weights", metavar="FILE", type=Path, help="VGG16's (default: from the Hugging Face Hub)"
    )
    add_blend(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.evaluation.perceptual import PerceptualScores
    from cycletrain.inference.evaluate import evaluate, means
    from cycletrain.inference.opening import OpenedModel
    from cycletrain.runs.formats import json_numbers

    asked, weights = _metrics(arguments), arguments.perceptual_weights
    opened = OpenedModel(arguments.model, arguments.scale, trust=arguments.trust)
    opened.blend(arguments.blend, arguments.blend_with)
    perceptual = PerceptualScores(asked, weights, "--perceptual-weights")
    scores = evaluate(opened, arguments.hr_dir, arguments.lr, perceptual)
    mean = means(scores)
    if arguments.json:
        images = {name: json_numbers(each) for name, each in scores.items()}
        print(json.dumps({**json_numbers(mean), "images": images}, indent=2))
        return
    width, others = max(map(len, [*scores, "image"])), list(mean)[1:]
    print(f"{'image':<{width}}  {'PSNR':>7}", *(f"{key.upper():>7}" for key in others), sep="  ")
    for name, each in [*scores.items(), ("mean", mean)]:
        print(f"{name:<{width}}  {each['psnr']:7.3f}", *(f"{each[key]:7.4f}" for key in others), sep="  ")


def _metrics(arguments: argparse.Namespace) -> list[str]:
    asked = arguments.metrics.lower().replace(",", " ").split()
    for name in asked:
        if name not in _METRICS:
            known = f"{nearest(name, _METRICS)}, among {', '.join(_METRICS)}"
            raise Refusal(f"--metrics has {name!r}. The nearest is {known}.")
    if arguments.perceptual_weights and not set(asked) & set(ON_VGG):
        raise Refusal("--perceptual-weights is for LPIPS and DISTS. Add --metrics lpips,dists.")
    return asked
