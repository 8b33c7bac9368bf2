"""What a run leaves for others to use: its weights, and the summary that scores them."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from cycletrain import __version__
from cycletrain.recipes import Recipe
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.formats import FORMAT_VERSION, json_numbers
from cycletrain.runs.settings import Settings
from cycletrain.runs.weights import SavedNetwork

_LIBRARIES = ("torch", "lightning", "torchmetrics", "hydra-core", "wandb")


def write_results(
    recipe: Recipe, settings: Settings, scores: Mapping[str, float], facts: Mapping[str, object]
) -> None:
    folder = RunFolder(Path(settings.run_dir))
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
