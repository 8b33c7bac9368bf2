"""The packaged configs, the resolvers that they use, and how a loss term's default is overridden."""

import math
import os
from collections.abc import Collection
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from cycletrain.config.keys import Config, leaves

_PACKAGE = Path(__file__).resolve().parent.parent
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package once installed from a wheel, and beside it in a checkout."""
GROUPS = ("generator", "degenerator", "critic", "gan", "degradation", "recipe", "experiment")
_RIVALS = {"weight": "share", "share": "weight"}


def _validation_interval(steps: object, log_every: object) -> int:
    """Return the default `validate_every`: a sixth of the run, from 20 to 500 steps, on a logged step."""
    if not (isinstance(steps, int) and isinstance(log_every, int) and log_every > 0):
        return 500  # The check of those keys says what is wrong with them.
    return min(log_every * math.ceil(max(steps / 6, 20) / log_every), 500)


OmegaConf.register_new_resolver("channels", lambda color: 1 if color == "luma" else 3, replace=True)
OmegaConf.register_new_resolver("if", lambda test, yes, no: yes if test else no, replace=True)
OmegaConf.register_new_resolver("installed", lambda module: find_spec(module) is not None, replace=True)
OmegaConf.register_new_resolver("path", lambda path: str(Path(str(path)).expanduser()), replace=True)
OmegaConf.register_new_resolver("_interval", _validation_interval, replace=True)
OmegaConf.register_new_resolver("_variable", lambda name, unset: os.getenv(name) or unset, replace=True)


@cache
def default_config() -> Config:
    """Return the config that Hydra composes from no overrides, in a tenth of the time that Hydra takes."""
    config = cast(Config, OmegaConf.to_container(OmegaConf.load(CONF_DIR / "train.yaml")))
    chosen = {group: name for entry in config.pop("defaults")[1:] for group, name in entry.items() if name}
    files = {
        group: (CONF_DIR / group / f"{name}.yaml").read_text(encoding="utf-8")
        for group, name in chosen.items()
    }
    parts = [
        OmegaConf.create(text if text.startswith("# @package _global_") else {group: OmegaConf.create(text)})
        for group, text in files.items()
    ]
    merged = cast(DictConfig, OmegaConf.unsafe_merge(config, *parts))
    return cast(Config, OmegaConf.to_container(displace_rivals(merged)))


def displace_rivals(config: DictConfig, written: Collection[str] | None = None) -> DictConfig:
    """Clear a loss term's `share` where only its `weight` is written, and the reverse, in place.

    A term has one or the other, and the one that is set last wins. `written` limits it to those keys.
    """
    plain = OmegaConf.to_container(config, resolve=False)
    losses = leaves({"losses": plain.get("losses")}) if isinstance(plain, dict) else {}
    given = [
        key for key, value in losses.items() if value is not None and (written is None or key in written)
    ]
    for key in given:
        term, _, last = key.rpartition(".")
        if key.count(".") == 3 and last in _RIVALS and f"{term}.{_RIVALS[last]}" not in given:
            OmegaConf.update(config, f"{term}.{_RIVALS[last]}", None, force_add=True)
    return config
