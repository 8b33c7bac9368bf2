"""A prior on a learned blur kernel."""

import torch
from torch import Tensor, nn

from cycletrain.errors import require_counts


class KernelPrior(nn.Module):
    """Low for a kernel that is smooth and fades to its edge. Without it, a few pairs' noise is learned."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        require_counts(scale=scale)
        self.scale = scale

    def forward(self, kernel: Tensor) -> Tensor:
        offsets = torch.linspace(-1, 1, len(kernel), dtype=kernel.dtype, device=kernel.device)
        far = (kernel * (offsets.square() + offsets[:, None].square())).square().sum()
        rough = kernel.diff(2, 0).square().sum() + kernel.diff(2, 1).square().sum()
        # The powers give one blur the same cost at every scale.
        zoom = self.scale / 4
        return rough * zoom**6 + 25 * far * zoom**2
