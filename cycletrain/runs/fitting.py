"""Matches a state dict to a network, and says which keys do not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from cycletrain.errors import printable

_MOST_NAMED = 6


@dataclass(frozen=True)
class Fit:
    fitting: dict[str, Tensor]
    missing: list[str]
    """The network's keys that the state lacks."""
    unused: list[str]
    """The state's keys that the network lacks."""
    misshapen: list[str]
    """For each key that has another shape in the network, both shapes in words."""

    @classmethod
    def of(cls, state: Mapping[str, Tensor], network: nn.Module) -> "Fit":
        wanted = network.state_dict()
        shared = [key for key in wanted if key in state]
        fitting = {
            key: state[key]
            for key in shared
            if nn.parameter.is_lazy(wanted[key]) or state[key].shape == wanted[key].shape
        }
        misshapen = [
            f"{key} has shape {tuple(state[key].shape)}, not {tuple(wanted[key].shape)}"
            for key in shared
            if key not in fitting
        ]
        missing = [key for key in wanted if key not in state]
        return cls(fitting, missing, [key for key in state if key not in wanted], misshapen)

    def faults(self, most: int | None = _MOST_NAMED) -> str | None:
        """Name the keys that do not fit, up to `most` of each kind, or return None if all do."""
        kinds = (
            ("it has no", self.missing, ", "),
            ("the network has no", self.unused, ", "),
            ("its", self.misshapen, "; its "),
        )
        said = [f"{start} {_listed(keys, between, most)}" for start, keys, between in kinds if keys]
        return printable("; ".join(said)) or None


def _listed(keys: Sequence[str], between: str, most: int | None) -> str:
    named = keys[:most]
    return between.join(named) + (f", and {len(keys) - len(named)} more" if len(named) < len(keys) else "")
