"""A loss term has a weight or a share. Whichever is set last, in a file or a command, displaces the other."""

from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from cycletrain.config.keys import leaves

_RIVALS = {"weight": "share", "share": "weight"}


def displace_rivals(config: DictConfig, written: Collection[str] | None = None) -> DictConfig:
    """For each of the `written` keys, by default all, whose rival was not written with it."""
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
