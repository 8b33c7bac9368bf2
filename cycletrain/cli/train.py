"""Train a generator and a degenerator. With no arguments, on the demo photos."""

import argparse
import os
from functools import partial
from pathlib import Path

_EXAMPLES = """\
examples:
  cycletrain train data.hr=photos scale=2 color=rgb
  cycletrain train data.hr=hr data.lr=lr generator=edsr recipe=dual steps=20000
  cycletrain train recipe=few_pairs data.hr=hr data.lr=lr data.extra_hr=photos
  cycletrain train resume=runs/2026-01-31_12-00-00
  cycletrain train -m seed=0,1,2

groups:
  recipe       cycle, supervised, dual, few_pairs, unpaired, adversarial
  generator    small, compact, edsr, rrdb, spandrel
  degenerator  conv, linear, linear_wide, blur
  critic       patch, unet, texture
  gan          non_saturating, hinge, least_squares, relativistic, wgan_gp
  degradation  classic, realesrgan
  experiment   overfit, div2k, speedrun_cpu, speedrun_gpu, or your own files through --config-dir

`cycletrain train --cfg job` prints every key with its value."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="a job for each of key=a,b,c")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", type=Path, help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a config to use in place of train.yaml")
    parser.add_argument("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")


def run(arguments: argparse.Namespace) -> int:
    from cycletrain.cli.hydra_app import launch

    # Asked first, because finding out for certain means importing torch, which `--cfg` does without.
    if {"RANK", "SLURM_PROCID"} & set(os.environ):
        from cycletrain.runs.ranks.launch import was_launched
        from cycletrain.runs.ranks.roles import take_part

        if was_launched():
            return take_part(partial(launch, arguments), arguments.overrides)
    launch(arguments, None)
    return 0
