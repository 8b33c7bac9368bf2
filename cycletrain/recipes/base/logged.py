"""What `self.log` makes of its arguments."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cycletrain.errors import Refusal

# Every value is a mean over the logging interval and the ranks, so these change nothing.
_ACCEPTED = {
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "sync_dist",
    "batch_size",
    "rank_zero_only",
    "add_dataloader_idx",
}


def as_logged(name: str, value: Any, options: Mapping[str, Any], device: torch.device) -> Tensor:
    for option, chosen in options.items():
        if option not in _ACCEPTED and not (option == "reduce_fx" and chosen in ("mean", torch.mean)):
            raise Refusal(
                f"self.log({name!r}) has {option}={chosen!r}, which is not supported: it logs means."
            )
    if isinstance(value, Real):
        return torch.full((), float(value), device=device)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = (
            f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        )
        raise Refusal(
            f"self.log({name!r}) takes one number, but got {found}. Log a mean, or name a Metric "
            "under `metrics`."
        )
    return value.detach().to(device)
