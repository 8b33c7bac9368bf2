"""Loading an optimiser's state into a run that goes another way than the one that saved it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# These say how a step is computed, not what it is.
_KEPT = ("fused", "foreach", "capturable")


def adapt_loaded_state(optimizer: Optimizer) -> None:
    optimizer.register_load_state_dict_pre_hook(_keep_own_implementation)
    optimizer.register_load_state_dict_post_hook(_lay_out_like_parameters)


def _keep_own_implementation(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    groups = [
        theirs | {key: ours[key] for key in _KEPT if key in ours}
        for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    return saved | {"param_groups": groups}


def _lay_out_like_parameters(optimizer: Optimizer) -> None:
    """Fused optimisers pair elements by memory order, and would mix up state that is laid out otherwise."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
