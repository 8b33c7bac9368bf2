"""Write a model's generator as safetensors or ONNX, for other tools."""

import argparse
from pathlib import Path

from cycletrain.cli.arguments import add_blend, add_model, add_overwrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, bicubic=False)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .safetensors or .onnx file")
    add_blend(parser)
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.inference.export import export

    blend = {"blend": arguments.blend, "blend_with": arguments.blend_with}
    export(arguments.model, arguments.output, trust=arguments.trust, overwrite=arguments.overwrite, **blend)
