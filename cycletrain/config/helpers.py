"""Keys of the user's own, such as `lr`, that exist only to be used as `${lr}`."""

import re
from collections.abc import Collection, Iterator

from cycletrain.config.keys import Config, is_under, leaves
from cycletrain.config.settings import unknown_keys

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values)\s*:\s*)?(\.*\w[\w.-]*)\s*[\[,}]")


def references(text: str) -> list[str]:
    return _REFERENCE.findall(text)


def referenced_keys(unresolved: Config) -> Iterator[str]:
    for key, value in leaves(unresolved).items():
        for name in references(str(value)):
            levels_up = len(name) - len(name.lstrip(".")) - isinstance(value, list)
            parents = key.split(".")[: -levels_up or None] if name.startswith(".") else []
            yield ".".join([*parents, name.lstrip(".")])


def without_helpers(resolved: Config, referenced: Collection[str]) -> Config:
    """Any other key that we do not know stays, to be refused."""
    for root, value in unknown_keys(resolved).items():
        for key in leaves({root: value}):
            if is_under(key, referenced):
                _drop(key, resolved, root)
    return resolved


def _drop(key: str, config: Config, root: str) -> None:
    """And the sections that it leaves empty, up to `root`."""
    *parents, last = key.split(".")
    section = config
    for parent in parents:
        section = section.get(parent, {})
    section.pop(last, None)
    if not section and key != root:
        _drop(".".join(parents), config, root)
