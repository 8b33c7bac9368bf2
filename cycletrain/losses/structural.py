"""SSIM and multi-scale SSIM as losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.similarity import SSIM_C1, SSIM_C2, SSIM_WINDOW, WindowMean, full_precision, ssim
from cycletrain.losses.arguments import flag, require_images, whole_number

_EXPONENTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_FLOOR = 0.01


class SSIMLoss(nn.Module):
    """1 - SSIM, for values from 0 to 1. kornia's `ssim_loss` is half of this, and counts padded borders."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 1 - ssim(prediction, target)


class MSSSIMLoss(nn.Module):
    """1 - MS-SSIM (Wang et al. 2003), for values from 0 to 1, averaged over the images and their channels.

    Five `levels` need 176 pixels a side. Fewer use the first exponents, scaled to the same sum. `padded`
    also counts the windows that reach over the border, into zeros, and needs only 16 pixels.
    torchmetrics' is unsafe under TF32, and gives no gradient once a level's similarity is negative.
    """

    def __init__(self, levels: int = 5, padded: bool = False) -> None:
        super().__init__()
        if whole_number("levels", levels) > len(_EXPONENTS):
            raise Refusal(f"levels is {levels}, but MS-SSIM has at most {len(_EXPONENTS)}.")
        self.padded = flag("padded", padded)
        self.exponents = [value * sum(_EXPONENTS) / sum(_EXPONENTS[:levels]) for value in _EXPONENTS[:levels]]

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        levels = len(self.exponents)
        least = 2 ** (levels - 1) * (1 if self.padded else SSIM_WINDOW)
        remedy = f"Raise patch_size, or give the loss fewer levels{'' if self.padded else ' or padded=true'}."
        require_images(f"MSSSIMLoss with {levels} levels", prediction, least, remedy)
        a, b = full_precision(prediction, target)
        factors = []
        for level, exponent in enumerate(self.exponents, 1):
            luminance, structure = self._maps(a, b)
            if level < levels:
                a, b = F.avg_pool2d(a, 2), F.avg_pool2d(b, 2)
            similarity = luminance * structure if level == levels else structure
            factors.append(_power(similarity.mean((2, 3)), exponent))
        return 1 - torch.stack(factors).log().sum(0).exp().mean()

    def _maps(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """SSIM's two factors at each window: luminance, and contrast with structure."""
        moments = torch.stack([a, b, a * a + b * b, a * b])
        moments = F.pad(moments, [SSIM_WINDOW // 2] * 4) if self.padded else moments
        mean_a, mean_b, squares, product = WindowMean.apply(moments)
        means_product, means_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
        luminance = (2 * means_product + SSIM_C1) / (means_squares + SSIM_C1)
        return luminance, (2 * (product - means_product) + SSIM_C2) / (squares - means_squares + SSIM_C2)


def _power(similarity: Tensor, exponent: float) -> Tensor:
    """Raise a similarity to a power. An untrained network's can be negative, and has no such power.

    Below a floor the result therefore decays towards 0 without reaching it, so that it keeps a gradient.
    """
    shortfall = (_FLOOR - similarity).relu()
    return (similarity.clamp(min=_FLOOR) / (1 + shortfall / _FLOOR)) ** exponent
