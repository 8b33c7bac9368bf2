"""Between the user's words and Hydra's: paths on the way in, errors on the way out."""

import os
import re
from typing import cast

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from cycletrain.errors import nearest
from cycletrain.runs.compose import CONF_DIR, default_config
from cycletrain.runs.keys import Config, leaves
from cycletrain.runs.settings import unknown_key

_LIST_KEYS = ("data.hr", "data.lr", "data.extra_hr")
_PATH_KEYS = (*_LIST_KEYS, "data.val_hr", "data.val_lr", "data.cache_dir", "run_dir", "resume", "init_from")


def quote_paths(overrides: list[str], *, sweep: bool) -> list[str]:
    """Hydra's grammar rejects accents, brackets and `=` in a bare value, and reads `007` as a number."""
    quoted = []
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+")
        if equals and name in _PATH_KEYS:
            value = _quote_value(value, sweep=sweep and name != "run_dir", may_be_list=name in _LIST_KEYS)
        quoted.append(f"{key}{equals}{value}")
    return quoted


def _quote_value(value: str, *, sweep: bool, may_be_list: bool) -> str:
    """A path that exists is taken as it stands, whatever else its commas and brackets could mean."""
    if "${" in value:
        return value
    if value and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (Path's raise on odd names)
        return _quote(value)
    if value.startswith(("'", '"')):
        return value
    if may_be_list and re.fullmatch(r"\[.*\]", value):
        items = re.fullmatch(r"\[([^\[\]'\"]+)\]", value)
        return f"[{','.join(_quote(item.strip()) for item in items[1].split(','))}]" if items else value
    return ",".join(map(_quote, value.split(",") if sweep else [value]))


def _quote(path: str) -> str:
    return path if path == "null" else QuotedString(path, Quote.single).with_quotes()


def starts_from_saved(overrides: list[str]) -> bool:
    return any(re.match(r"\+*(resume|init_from)=(?!null$)", override) for override in overrides)


def allow_saved_keys(overrides: list[str]) -> list[str]:
    """A saved network has keys that the default one lacks. They are checked once it has been read."""
    nested = r"(generator|degenerator|noise|critic|degradation|recipe|losses|optim)\.[\w.]+="
    return [f"++{override}" if re.match(nested, override) else override for override in overrides]


def explain(error: Exception) -> str:
    """One message for an error that Hydra met while composing."""
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot parse {error.override!r}: {text.splitlines()[0]}. "
            "Write KEY=VALUE, and quote unusual characters twice: \"key='a(b)'\"."
        )
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        options = ", ".join(error.options)
        return (
            f"Unknown {group} {choice!r}. The nearest is {nearest(choice, error.options)}, among {options}."
        )
    if match := re.match(r"Could not override '(.+?)'\.\s+To append", text):
        key = match[1]
        parent = getattr(error.__cause__, "parent_node", None)
        if isinstance(parent, DictConfig) and "_target_" in parent and not key.endswith(".lr"):
            return _unknown_argument(key, parent)
        adding = f" To add a loss term, write +{key}=..." if key.startswith("losses.") else ""
        return unknown_key(key, _valid_keys(error.__cause__)) + adding
    return f"{text} {str(error.__cause__).splitlines()[0]}" if error.__cause__ else text


def _unknown_argument(key: str, node: DictConfig) -> str:
    siblings = [f"{key.rpartition('.')[0]}.{name!s}" for name in node if not str(name).startswith("_")]
    message = unknown_key(key, siblings) if siblings else f"The config has no key {key}."
    return f"{message} To pass {node._target_} another argument, write +{key}=..."


def _valid_keys(cause: BaseException | None) -> list[str]:
    """The default keys, and those beside the misspelt one, which may come from the user's own files."""
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        defaults = default_config()
    keys = [*leaves(defaults), *defaults, "experiment"]
    parent = getattr(cause, "parent_node", None)
    if isinstance(parent, DictConfig):
        prefix = str(getattr(cause, "full_key", "")).rpartition(".")[0]
        if prefix:
            keys = [key for key in keys if not key.startswith(f"{prefix}.")]
            keys += leaves({prefix: cast(Config, OmegaConf.to_container(parent))})
    return keys
