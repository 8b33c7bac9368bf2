"""Enlarge an image, or a folder of them, with a model's generator."""

import argparse

from cycletrain.cli.arguments import add_blend, add_files, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_files(parser)
    parser.add_argument(
        "--tile", metavar="PIXELS", type=int, help="a tile's side in the input; 0 for no tiles"
    )
    add_blend(parser)


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.inference.model import Model

    blend = {"blend": arguments.blend, "blend_with": arguments.blend_with}
    model = Model(arguments.model, scale=arguments.scale, trust=arguments.trust, **blend)
    files = arguments.input, arguments.output
    return 1 if model.upscale_files(*files, tile=arguments.tile, overwrite=arguments.overwrite) else 0
