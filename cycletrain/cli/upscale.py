"""Enlarge an image, or a folder of them, with a model's generator."""

import argparse

from cycletrain.cli.arguments import add_blend, add_files, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_files(parser)
    parser.add_argument(
        "--tile", metavar="PIXELS", type=int, help="a tile's side in the input; 0 for no tiles"
    )
    parser.add_argument(
        "--outscale", metavar="FACTOR", type=float, help="the result's size as any multiple of the input's"
    )
    parser.add_argument(
        "--width", metavar="PIXELS", type=int, help="the result's width; alone, it keeps the shape"
    )
    parser.add_argument("--height", metavar="PIXELS", type=int, help="the result's height, likewise")
    add_blend(parser)


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.inference.model import Model

    blend = {"blend": arguments.blend, "blend_with": arguments.blend_with}
    size = {name: getattr(arguments, name) for name in ("outscale", "width", "height")}
    scale = arguments.scale
    if arguments.model == "bicubic" and scale is None and any(value is not None for value in size.values()):
        scale = 1  # Straight to that size.
    model = Model(arguments.model, scale=scale, trust=arguments.trust, **blend)
    files = arguments.input, arguments.output
    return 1 if model.upscale_files(*files, tile=arguments.tile, overwrite=arguments.overwrite, **size) else 0
