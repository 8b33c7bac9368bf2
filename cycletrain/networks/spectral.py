"""A convolution with spectral norm (Miyato et al. 2018), as Real-ESRGAN's critic stores and computes it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SpectralConv(nn.Module):
    """Equals `torch.nn.utils.spectral_norm` on a convolution without bias, in its state and its output.

    That function's hook assigns an attribute at each call, which a captured step cannot replay. Its successor
    in `parametrizations` iterates in the other order, and so gives other scores from the same weights.
    """

    weight_u: Tensor
    weight_v: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.padding = stride, (size - 1) // 2
        self.weight_orig = nn.Parameter(nn.Conv2d(inputs, outputs, size, bias=False).weight.detach())
        self.register_buffer("weight_u", torch.randn(outputs))
        self.register_buffer("weight_v", torch.empty(inputs * size**2))
        self._iterate()

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            if self.training:
                self._iterate()
            # Copies, because a second forward pass may overwrite the vectors before this one's backward.
            norm = self.weight_u.clone() @ (self.weight_orig.flatten(1) @ self.weight_v.clone())
        return F.conv2d(features, self.weight_orig / norm, stride=self.stride, padding=self.padding)

    def _iterate(self) -> None:
        """Take one step of the power method towards the largest singular vectors."""
        matrix = self.weight_orig.detach().flatten(1)
        self.weight_v.copy_(F.normalize(matrix.T @ self.weight_u, dim=0))
        self.weight_u.copy_(F.normalize(matrix @ self.weight_v, dim=0))
