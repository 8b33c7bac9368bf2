"""Builds what a config names by `_target_`, and decides whether a saved file may name it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate

from cycletrain import losses, networks, recipes
from cycletrain.config.keys import Config, is_under
from cycletrain.config.references import PATH_KEYS, RUN_DIR
from cycletrain.data import degradations
from cycletrain.errors import Refusal, cause_of, nearest

# Exact names, not a prefix: `cycletrain.config.targets.sys.exit` starts with ours too.
OWN_NETWORKS = frozenset(f"cycletrain.networks.{name}" for name in networks.__all__)
_HARMLESS = OWN_NETWORKS | {
    *(f"cycletrain.losses.{name}" for name in losses.__all__),
    *(f"cycletrain.recipes.{name}" for name in recipes.__all__),
    *(f"cycletrain.data.degradations.{name}" for name in degradations.__all__),
    *(f"torch.nn.{name}" for name in dir(torch.nn) if name.endswith("Loss")),
    *(f"torch.nn.functional.{name}" for name in dir(torch.nn.functional) if name.endswith("_loss")),
    "cycletrain.engine.muon.Muon",
    "cycletrain.engine.schedule.Schedule",
    "cycletrain.engine.schedule.WeightSchedule",
    *(
        f"torch.optim.{name}"
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
    ),
    *(f"torch.optim.lr_scheduler.{name}" for name in torch.optim.lr_scheduler.__all__),
}
_PLAIN_VARIABLE = re.compile(r"\$\{oc\.env:\w+(,[^${}]*)?\}")


def needs_trust(config: object) -> bool:
    """Whether a saved config could run code other than ours."""
    return any(_untrusted(config))


def require_trust(config: object, source: Path, remedy: str) -> None:
    """Refuse a saved config that could run code other than ours."""
    untrusted = list(dict.fromkeys(_untrusted(config)))
    if untrusted:
        raise Refusal(
            f"{source} names {', '.join(untrusted)}, which cycletrain does not ship, and building it runs "
            f"that code. If you trust the file, add {remedy}."
        )


def build(node: Config, key: str, **extra: Any) -> Any:
    """Call Hydra's `instantiate`, with errors that name the config key."""
    target = locate(node, key)
    _refuse_unknown_arguments(node, key, target)
    try:
        return instantiate(node, _convert_="all", **extra)
    except Exception as error:
        raise Refusal(f"{key} ({node['_target_']}) cannot be built: {error.__cause__ or error}") from error


def build_callable(node: Config, key: str) -> Callable[..., Any]:
    """Build a callable. A function that needs more than the node's arguments is returned as a partial."""
    target, extra = locate(node, key), {}
    if inspect.isroutine(target):
        try:
            inspect.signature(target).bind(**{name: node[name] for name in node if not name.startswith("_")})
        except (TypeError, ValueError):
            extra["_partial_"] = True
    made = build(node, key, **extra)
    if not callable(made):
        raise Refusal(f"{key} must be callable, but is {type(made).__name__}.")
    return made


def locate(node: Config, key: str) -> Any:
    """Import a node's `_target_`, without calling it."""
    # An installed command does not look in the current folder as `python script.py` would. It goes last,
    # and only for a user's own class, so that files lying there cannot stand in for a library.
    if needs_trust(node) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    name = node["_target_"]
    try:
        return _resolve(name)
    except Exception as error:
        hint = "Its module must be installed, on PYTHONPATH or in the current folder."
        if name.startswith(("cycletrain.", "torch.optim.")):
            hint = f"The nearest valid name is {nearest(name, _HARMLESS)}."
        cause = cause_of(error)
        raise Refusal(f"{key}._target_ is {name}, which cannot be imported ({cause}). {hint}") from error


def _resolve(name: str) -> Any:
    """Import a dotted name. `pkgutil.resolve_name` would report a failed import as a missing attribute."""
    first, *rest = name.split(".")
    found = import_module(first)
    for part in rest:
        is_submodule = hasattr(found, "__path__") and not hasattr(found, part)
        found = import_module(f"{found.__name__}.{part}") if is_submodule else getattr(found, part)
    return found


def _untrusted(config: object, key: str = "") -> Iterator[str]:
    """Yield each target that we do not ship, and each interpolation that could do harm."""
    if isinstance(config, Mapping):
        for name, value in config.items():
            if name == "_target_" and not (isinstance(value, str) and value in _HARMLESS):
                yield repr(value)
            else:
                yield from _untrusted(value, f"{key}.{name}".lstrip("."))
    elif isinstance(config, list | tuple):
        for item in config:
            yield from _untrusted(item, key)
    elif isinstance(config, str):
        # An interpolation can make a node with a target, or send a secret to wandb, but not in a path.
        text = _PLAIN_VARIABLE.sub(" ", config) if is_under(key, PATH_KEYS) else config
        if "${" in text.replace(RUN_DIR, " "):
            yield repr(config)


def _refuse_unknown_arguments(node: Config, key: str, target: Any) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in map(str, node):
        if name not in parameters and name not in (
            "_target_",
            "_partial_",
            "_args_",
            "_convert_",
            "_recursive_",
        ):
            hint = f"The nearest valid key is {key}.{nearest(name, parameters)}. " if parameters else ""
            raise Refusal(
                f"Unknown key {key}.{name}: {node['_target_']} takes no such argument. "
                f"{hint}To drop the key, pass '~{key}.{name}'."
            )
