"""Kills training with SIGKILL at random moments, and checks that each run resumes to the unbroken one.

Every other kill waits for a file to be half written. Each run is a fork of this process, which saves the
seconds that importing takes, so it needs a system that can fork.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import load_file

from cycletrain.cli.main import main as cycletrain

RECIPES = ("cycle", "unpaired", "adversarial", "few_pairs", "dual", "supervised")
WORDS = (
    *("steps=24", "log_every=3", "checkpoint_every=4", "validate_every=12", "gradients_every=8"),
    *("batch_size=4", "patch_size=12", "generator.width=8", "generator.depth=1", "data.zooms=[1]"),
    *("ema_decay=0.9", "wandb.mode=disabled"),
)


def start(run: Path, *words: str) -> int:
    child = os.fork()
    if child == 0:
        os.dup2(os.open(run.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            os._exit(cycletrain(["train", *words]))
        finally:
            traceback.print_exc()
            os._exit(1)
    return child


def wait_for(child: int, folder: Path, pattern: str) -> bool:
    """Until such a file exists, or the child ends. The child is left for `os.waitpid`."""
    while not any(folder.glob(pattern)):
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return False
        time.sleep(0.0002)
    return True


def results(folder: Path) -> object:
    files = sorted(folder.rglob("*.safetensors"))
    weights = {
        (str(path.relative_to(folder)), key): value.tolist()
        for path in files
        for key, value in load_file(path).items()
    }
    return weights, (folder / "metrics.csv").read_text()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Only a CPU repeats itself bit for bit.
    torch.set_num_threads(1)
    for module in ("cycletrain.training.run", "cycletrain.cli.hydra_app", "torch._dynamo"):
        import_module(module)
    chance, kills, in_a_write, failures = random.Random(arguments.seed), 0, 0, 0
    unbroken: dict[str, tuple[object, float]] = {}
    while kills < arguments.kills:
        recipe = arguments.recipes[kills // 2 % len(arguments.recipes)]
        with tempfile.TemporaryDirectory() as temporary:
            run = Path(temporary) / "run"
            child = start(run, f"run_dir={run}", f"recipe={recipe}", *WORDS)
            if not wait_for(child, run, "config.yaml"):
                sys.exit(f"The {recipe} run did not start:\n{run.with_suffix('.log').read_text()}")
            began = time.perf_counter()
            if recipe not in unbroken:
                os.waitpid(child, 0)
                unbroken[recipe] = results(run), time.perf_counter() - began
                continue
            expected, seconds = unbroken[recipe]
            time.sleep(chance.uniform(0, seconds))
            if kills % 2:
                wait_for(child, run, ".*.partial")
            os.kill(child, signal.SIGKILL)
            if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
                continue  # It had finished.
            kills, writing = kills + 1, any(run.rglob(".*.partial"))
            in_a_write += writing
            resumed = os.waitpid(start(run, f"resume={run}"), 0)[1] == 0 and results(run) == expected
            failures += not resumed
            moment = "in a write" if writing else "between writes"
            print(f"{recipe}, killed {moment}: {'same' if resumed else 'DIFFERENT'}", flush=True)
    print(f"{kills - failures} of {kills} resumed to the same run; {in_a_write} were killed in a write.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
