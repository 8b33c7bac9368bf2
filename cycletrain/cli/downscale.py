"""Shrink an image, or a folder of them, with the degradation that a model has learned."""

import argparse

from cycletrain.cli.arguments import add_files, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_files(parser)
    parser.add_argument("--no-noise", action="store_true", help="leave out the learned noise")


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.inference.model import Model

    model = Model(arguments.model, scale=arguments.scale, trust=arguments.trust)
    files = arguments.input, arguments.output
    return (
        1 if model.downscale_files(*files, noise=not arguments.no_noise, overwrite=arguments.overwrite) else 0
    )
