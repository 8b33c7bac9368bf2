"""Score a model on a folder of HR images: PSNR and SSIM on luma and in RGB, and perceptual scores."""

import argparse
import json
from pathlib import Path

from cycletrain.cli.arguments import add_blend, add_model
from cycletrain.config.monitor import ON_VGG, PERCEPTUAL
from cycletrain.errors import Refusal, nearest

_METRICS = ("psnr", "ssim", "rgb_psnr", "rgb_ssim", *PERCEPTUAL)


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
    for name in set(asked) - mean.keys():
        raise Refusal(f"--metrics has {name}, but {arguments.model} is a luma model, which makes no colour.")
    if arguments.json:
        images = {name: json_numbers(each) for name, each in scores.items()}
        print(json.dumps({**json_numbers(mean), "images": images}, indent=2))
        return
    width = max(map(len, [*scores, "image"]))
    print(f"{'image':<{width}}", *(f"{key.upper():>7}" for key in mean), sep="  ")
    for name, each in [*scores.items(), ("mean", mean)]:
        cells = (f"{each[key]:{max(len(key), 7)}.{3 if key.endswith('psnr') else 4}f}" for key in mean)
        print(f"{name:<{width}}", *cells, sep="  ")


def _metrics(arguments: argparse.Namespace) -> list[str]:
    asked = arguments.metrics.lower().replace(",", " ").split()
    for name in asked:
        if name not in _METRICS:
            known = f"{nearest(name, _METRICS)}, among {', '.join(_METRICS)}"
            raise Refusal(f"--metrics has {name!r}. The nearest is {known}.")
    if arguments.perceptual_weights and not set(asked) & set(ON_VGG):
        raise Refusal("--perceptual-weights is for LPIPS and DISTS. Add --metrics lpips,dists.")
    return asked
