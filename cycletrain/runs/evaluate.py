"""Scoring a saved model, or bicubic, on a folder."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from cycletrain.data.folders import read_pairs
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.protocol import (
    Score,
    at_8_bits,
    best_device,
    bicubic_output,
    score,
    size_problems,
    upscale,
)
from cycletrain.images.pixels import ImagePair
from cycletrain.runs.weights import read_model


def evaluate(
    model: str, hr_dir: Path, lr_dir: Path | None, scale: int | None, *, trust: bool
) -> dict[str, Score]:
    """Each image's score, by stem."""
    enlarge, scale = _open(model, scale, trust)
    pairs, problems = read_pairs(hr_dir, lr_dir, scale)
    refuse_all("The data", problems + size_problems(pairs, scale))
    scores = {}
    for pair in tqdm(pairs, "Scoring", leave=False, delay=2, disable=None):
        pair = at_8_bits(pair, scale, bicubic=lr_dir is None)
        scores[pair.name] = score(enlarge(pair), pair.hr, scale)
    return scores


def _open(model: str, scale: int | None, trust: bool) -> tuple[Callable[[ImagePair], Tensor], int]:
    if model == "bicubic":
        if scale is None:
            raise Refusal("bicubic needs --scale: 2, 3, 4 or 8.")
        return lambda pair: bicubic_output(pair.lr, scale), scale
    networks = read_model(Path(model), trust=trust)
    saved = networks.get("generator")
    if saved is None:
        raise Refusal(
            f"{model} holds a {next(iter(networks))}. Scoring needs generator.safetensors, or the run folder."
        )
    if scale not in (None, saved.scale):
        raise Refusal(f"--scale is {scale}, but {saved.path} was trained for scale {saved.scale}.")
    generator = saved.rebuild(trust=trust).to(best_device())
    return lambda pair: upscale(generator, pair, saved.color), saved.scale
