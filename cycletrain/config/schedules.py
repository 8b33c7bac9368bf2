"""Lets a new `optim.<network>.schedule._target_` shed the arguments of the schedule that it replaces.

Hydra merges nodes, so MultiStepLR would otherwise be handed the default schedule's `shape` and `warmup`.
"""

import re
from collections.abc import Iterable, Iterator

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from cycletrain.config.defaults import default_config
from cycletrain.config.keys import Config, leaves

Argument = tuple[str | None, str]
"""The `_target_` that a file names for a schedule, if it does, and an argument that the file gives it."""

_KEY = re.compile(r"((?:.+\.)?schedule)\.(\w+)")
# A user's own function may rely on inheriting `shape` and `warmup`.
_KNOWN = ("torch.optim.", "cycletrain.")


def schedule_arguments(config: Config) -> Iterator[Argument]:
    """Yield the arguments that one file gives to its schedules."""
    values = leaves(config)
    for found in filter(None, map(_KEY.fullmatch, values)):
        target = values.get(f"{found[1]}._target_")
        if not found[2].startswith("_"):
            yield target and str(target), found[2]


def drop_replaced_arguments(config: DictConfig, in_files: set[Argument], overrides: Iterable[str]) -> None:
    """Delete, in place, each argument that only came with another `_target_`.

    One that the user wrote for this schedule stays, to take effect or be refused.
    """
    in_files = {*in_files, *schedule_arguments(default_config())}
    parsed = OverridesParser.create().parse_overrides([word for word in overrides if "schedule" in word])
    typed = leaves({override.key_or_group: override.value() for override in parsed})
    plain = OmegaConf.to_container(config, resolve=False)
    values = leaves({"optim": plain.get("optim")}) if isinstance(plain, dict) else {}
    for found in filter(None, map(_KEY.fullmatch, values)):
        key, node, name = found[0], found[1], found[2]
        target = str(values.get(f"{node}._target_"))
        owners = {owner for owner, argument in in_files if argument == name}
        is_meant = key in typed or target in owners or (None in owners and f"{node}._target_" not in typed)
        if target.startswith(_KNOWN) and owners - {None} and not is_meant:
            with open_dict(OmegaConf.select(config, node)) as schedule:
                del schedule[name]
