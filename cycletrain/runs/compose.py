"""Our packaged Hydra configs, and telling what the user chose from what is merely a default."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cycletrain.errors import Refusal
from cycletrain.runs.keys import Config, differences, is_under

_PACKAGE = Path(__file__).resolve().parent.parent
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package once installed from a wheel, and beside it in a checkout."""

OmegaConf.register_new_resolver("channels", lambda color: 1 if color == "luma" else 3, replace=True)
OmegaConf.register_new_resolver("if", lambda test, yes, no: yes if test else no, replace=True)
OmegaConf.register_new_resolver("installed", lambda module: find_spec(module) is not None, replace=True)
OmegaConf.register_new_resolver("path", lambda path: str(Path(str(path)).expanduser()), replace=True)


@dataclass(frozen=True)
class Request:
    """One job's composed config, not yet resolved."""

    config: DictConfig
    chosen: frozenset[str]
    """Keys that were named on the command line, or that some config file moved from their default."""

    @classmethod
    def of_job(cls, config: DictConfig, overrides: list[str]) -> "Request":
        """Call it inside a Hydra job."""
        named = {override.partition("=")[0].lstrip("+~") for override in overrides}
        changed = differences(_plain(config, resolve=False), default_config())
        return cls(config, frozenset(named.intersection(_all_keys(config)).union(changed)))

    def chose(self, root: str) -> bool:
        return any(is_under(key, [root]) for key in self.chosen)

    def choosing(self, key: str, value: object) -> "Request":
        config = copy.deepcopy(self.config)
        config[key] = value
        return Request(config, self.chosen | {key})

    def value(self, key: str) -> object:
        return self.resolved({}).get(key)

    def resolved(self, instead: Config) -> Config:
        """The plain config, with `instead` replacing top-level keys before anything refers to them."""
        config = OmegaConf.create(_plain(self.config, resolve=False) | instead)
        OmegaConf.copy_cache(self.config, config)
        return _plain(config, resolve=True)


def default_config() -> Config:
    return _plain(hydra.compose("train"), resolve=False)


def _all_keys(config: DictConfig, prefix: str = "") -> set[str]:
    keys = set()
    for key, value in config.items_ex(resolve=False):
        keys.add(f"{prefix}{key!s}")
        if isinstance(value, DictConfig):
            keys |= _all_keys(value, f"{prefix}{key!s}.")
    return keys


def _plain(config: DictConfig, *, resolve: bool) -> Config:
    try:
        return cast(Config, OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve))
    except OmegaConfBaseException as error:
        raise Refusal(f"{error.full_key} has no value: {str(error).splitlines()[0]}") from error
