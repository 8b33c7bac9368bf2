"""SSIM as a loss."""

from torch import Tensor, nn

from cycletrain.images.similarity import ssim


class SSIMLoss(nn.Module):
    """1 - SSIM, for values from 0 to 1. kornia's `ssim_loss` is half of this, and counts padded borders."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 1 - ssim(prediction, target)
