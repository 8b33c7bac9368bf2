"""Write a model's generator as safetensors or ONNX, for other tools."""

import argparse
from pathlib import Path

from cycletrain.cli.model_arguments import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, bicubic=False)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .safetensors or .onnx file")


def run(arguments: argparse.Namespace) -> None:
    from cycletrain.runs.export import export

    export(arguments.model, arguments.output, trust=arguments.trust)
