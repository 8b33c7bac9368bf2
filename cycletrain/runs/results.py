"""What a run leaves for others to use: its weights, and the summary that scores them."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version

from cycletrain import __version__
from cycletrain.recipes import Recipe
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.formats import FORMAT_VERSION, json_numbers
from cycletrain.runs.settings import Settings
from cycletrain.runs.weights import SavedNetwork

_LIBRARIES = ("torch", "lightning", "torchmetrics", "hydra-core", "wandb")


def beats_best(folder: RunFolder, scores: Mapping[str, float]) -> bool:
    """Scores on other validation images, which bicubic's gives away, do not count against these."""
    try:
        best = json.loads(folder.best.summary.read_bytes())
        return (
            scores["val/psnr"] > best["psnr"] or abs(scores["val/bicubic_psnr"] - best["bicubic_psnr"]) > 1e-3
        )
    except (OSError, ValueError, KeyError, TypeError):
        return True


def write_results(
    folder: RunFolder,
    recipe: Recipe,
    settings: Settings,
    scores: Mapping[str, float],
    facts: Mapping[str, object],
) -> None:
    folder.make()
    for role, network in recipe.results().items():
        node, state = getattr(settings, role), network.state_dict()
        SavedNetwork(folder.weights(role), role, node, settings.scale, settings.color, state).write()
    summary = {
        "format_version": FORMAT_VERSION,
        **facts,
        **{
            name.removeprefix("val/").replace("/", "_"): value for name, value in json_numbers(scores).items()
        },
        "versions": {
            "cycletrain": __version__,
            "python": platform.python_version(),
            **{library: version(library) for library in _LIBRARIES},
        },
    }
    with replacing(folder.summary) as file:
        file.write(json.dumps(summary, indent=2).encode() + b"\n")
