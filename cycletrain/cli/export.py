"""Write a model's generator as safetensors, .pth or ONNX, for other tools."""

import argparse
from pathlib import Path

from cycletrain.cli.arguments import add_blend, add_model, add_overwrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, bicubic=False)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .safetensors, .pth or .onnx file")
    parser.add_argument(
        "--any-weights",
        action="store_true",
        help="write the weights even if spandrel would not give the same picture from them",
    )
    add_blend(parser)
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.inference.export import export

    blend = {"blend": arguments.blend, "blend_with": arguments.blend_with}
    export(
        arguments.model,
        arguments.output,
        trust=arguments.trust,
        overwrite=arguments.overwrite,
        any_weights=arguments.any_weights,
        **blend,
    )
