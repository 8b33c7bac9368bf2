#!/usr/bin/env python
"""Train every architecture of spandrel for two steps at a small size, and list those that cannot.

A name from conf/generator, such as swinir_m, trains that size with one group of blocks.
"""

import argparse
import contextlib
import gc
import inspect
import io
import json
import multiprocessing
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image

from cycletrain import data
from cycletrain.cli.main import main as cycletrain
from cycletrain.config.defaults import CONF_DIR
from cycletrain.networks.spandrel import SCALE_NAMES, architectures

GROUPS = ("depths", "depth", "num_heads", "num_heads_window", "num_heads_stripe")
COUNTS = (
    *("n_blocks", "n_block", "num_blocks", "num_block", "num_conv", "num_layers", "num_groups", "res_num"),
    *("n_resgroups", "n_resblocks", "middle_blk_num", "num_refinement_blocks"),
)
# What a class needs, or what makes it small where the rule in `shrunk` does not.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "AuraSR": {
        "dim": 8,
        "image_size": 64,
        "input_image_size": 16,
        "style_network": {"dim_in": 128, "dim_out": 16, "depth": 1},
        "attn_depths": [1] * 5,
        "mid_attn_depth": 1,
    },
    "DRUNet": {"nc": [8, 16, 32, 64]},
    "FBCNN": {"nc": [8, 16, 32, 512], "nb": 2},
    "FFTformer": {"dim": 8, "num_blocks": [1, 1, 1]},
    "IPT": {"patch_size": 12, "n_feats": 12},
    "KBNet_l": {"num_blocks": [1] * 4},
    "KBNet_s": {"width": 16, "enc_blk_nums": [1] * 4, "dec_blk_nums": [1] * 4},
    "MixDehazeNet": {"depths": [1] * 5},
    "NAFNet": {"enc_blk_nums": [1], "dec_blk_nums": [1]},
    "SAFMN": {"dim": 8},
    "SAFMNBCIE": {"dim": 8},
    "SCUNet": {"config": [1] * 7},
    "Uformer": {"img_size": 128, "embed_dim": 8, "depths": [1] * 9, "num_heads": [1] * 9},
}
FIXED_SCALES = {
    "AuraSR": 4,
    "MMRealSR": 4,
    "SAFMNBCIE": 1,
    "UpCunet2x": 2,
    "UpCunet2x_fast": 2,
    "UpCunet3x": 3,
    "UpCunet4x": 4,
}


def shrunk(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the arguments that set a depth, cut to one group of two blocks."""
    small: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in GROUPS and isinstance(value, list | tuple):
            small[name] = [2 if name.startswith("depth") else value[0]]
        elif name in COUNTS and isinstance(value, int):
            small[name] = min(value, 2)
    return small


def overrides_for(name: str) -> list[str]:
    if name in architectures():
        taken = inspect.signature(architectures()[name].__init__).parameters
        arguments = shrunk({key: taken[key].default for key in taken}) | ARGUMENTS.get(name, {})
        scale = FIXED_SCALES.get(name, 2 if taken.keys() & set(SCALE_NAMES) else 1)
        arguments |= {"upscaling_factor": 2} if name == "SAFMNBCIE" else {}  # It folds by this and unfolds.
        words = ["generator=spandrel", f"generator.architecture={name}", f"scale={scale}"]
        words += ["degradation=classic"] if scale == 1 else []
    else:
        node = yaml.safe_load((CONF_DIR / f"generator/{name}.yaml").read_text())
        arguments, words = shrunk(node["arguments"]), [f"generator={name}"]
    values = {key: json.dumps(value).replace('"', "") for key, value in arguments.items()}
    return [*words, *(f"++generator.arguments.{key}={value}" for key, value in values.items())]


def train(folder: Path, name: str, overrides: list[str]) -> str:
    """Return why two steps failed, or nothing."""
    run, said = folder / "runs" / name, io.StringIO()
    words = ["recipe=supervised", "steps=2", "batch_size=2", "data.zooms=[1]", "wandb.mode=disabled"]
    words += [f"run_dir={run}", f"data.hr={folder / 'train'}", f"data.val_hr={folder / 'val'}", *overrides]
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            status = cycletrain(["train", *words])
        except Exception as error:
            return f"A step raised {error!r}"
    if status:
        return " ".join(said.getvalue().rpartition("error: ")[2].split())[-400:]
    skipped = json.loads((run / "summary.json").read_text())["skipped_steps"]
    return f"{skipped} steps had gradients that were not finite." if skipped else ""


def attempt(folder: Path, name: str, seconds: int) -> None:
    """Train in a process of its own, which the kernel stops after `seconds` of CPU time."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    fault = train(folder, name, overrides_for(name))
    print(f"{name}: {f'CANNOT. {fault}' if fault else 'trains'}", flush=True)
    sys.exit(3 if fault else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="architectures or named sizes; by default every architecture"
    )
    parser.add_argument("--seconds", type=int, default=300, help="of CPU time that each may take")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    names, failed = options.names or sorted(architectures()), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for part, photo, side in (("train", "astronaut", 96), ("val", "coffee", 60)):
            (folder / part).mkdir()
            with Image.open(Path(data.__file__).parent / f"photos/{photo}.png") as image:
                image.crop((200, 100, 200 + side, 112 + side)).save(folder / part / f"{photo}.png")
        # Also imports, once, all that the other processes need.
        if fault := train(folder, "control", overrides_for("Compact")):
            sys.exit(f"Not even Compact trains: {fault}")
        gc.freeze()  # Or each process would copy all the libraries' objects as it collects.
        for name in names:
            process = multiprocessing.get_context("fork").Process(
                target=attempt, args=(folder, name, options.seconds)
            )
            process.start()
            process.join()
            if process.exitcode == -signal.SIGXCPU:
                print(f"{name}: not finished in {options.seconds} s", flush=True)
            failed += [name] if process.exitcode else []
    print(f"{len(names) - len(failed)} of {len(names)} trained. The others: {', '.join(failed) or 'none'}.")


if __name__ == "__main__":
    main()
