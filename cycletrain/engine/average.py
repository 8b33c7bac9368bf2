"""An exponential moving average of a network's weights."""

import copy

import torch
from torch import Tensor, nn

from cycletrain.engine.internals import foreach_add_, foreach_mul_, foreach_sub


class MovingAverage(nn.Module):
    """Holds the averaged copy as `network`.

    `torch.optim.swa_utils.AveragedModel` reads its counter back at every update and cannot be told to skip
    one; here both the skip and the warm-up are arithmetic on the device.
    """

    updates: Tensor

    def __init__(self, source: nn.Module, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def update(self, source: nn.Module, applied: Tensor) -> None:
        """Follow `source` by one step, unless that step was skipped. Buffers are copied, not averaged."""
        averages: list[Tensor] = list(self.network.parameters())
        # The decay starts low, so that a short run does not end near its initial weights.
        count = self.updates.double()
        decay = ((1 + count) / (10 + count)).clamp(max=self.decay)
        moves = foreach_sub(list(source.parameters()), averages)
        foreach_mul_(moves, ((1 - decay) * applied).to(averages[0].dtype))
        foreach_add_(averages, moves)
        for kept, current in zip(self.network.buffers(), source.buffers(), strict=True):
            kept.copy_(torch.where(applied, current, kept))
        self.updates += applied
