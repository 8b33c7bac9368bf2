"""Score a model on a folder of HR images: PSNR and SSIM on luma, as papers do."""

import argparse
import json
from pathlib import Path

from cycletrain.cli.model_arguments import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("hr_dir", metavar="HR_DIR", type=Path, help="the true images")
    parser.add_argument("--lr", metavar="DIR", type=Path, help="their LR partners (default: made by bicubic)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.evaluation.protocol import mean_score
    from cycletrain.runs.evaluate import evaluate
    from cycletrain.runs.formats import json_numbers

    scores = evaluate(arguments.model, arguments.hr_dir, arguments.lr, arguments.scale, trust=arguments.trust)
    mean = mean_score(scores.values())
    if arguments.json:
        images = {name: json_numbers(score._asdict()) for name, score in scores.items()}
        print(json.dumps({**json_numbers(mean._asdict()), "images": images}, indent=2))
        return
    width = max(map(len, [*scores, "image"]))
    print(f"{'image':<{width}}  {'PSNR':>7}  {'SSIM':>6}")
    for name, score in [*scores.items(), ("mean", mean)]:
        print(f"{name:<{width}}  {score.psnr:7.3f}  {score.ssim:6.4f}")
