"""A loss on the Fourier transform of the error."""

import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.similarity import full_precision
from cycletrain.losses.arguments import flag, not_negative, require_images, whole_number


class FocalFrequency(nn.Module):
    """The focal frequency loss (Jiang et al. 2021): each frequency's squared error, weighted by its size.

    A weight is the error's magnitude to the power `alpha`, or with `log_matrix` the logarithm of one more
    than that, over the largest in its channel. `patch_factor` first cuts each side into that many pieces.
    """

    def __init__(self, alpha: float = 1, patch_factor: int = 1, log_matrix: bool = False) -> None:
        super().__init__()
        self.alpha, self.log_matrix = not_negative("alpha", alpha), flag("log_matrix", log_matrix)
        self.patch_factor = whole_number("patch_factor", patch_factor)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_images("FocalFrequency", prediction)
        (height, width), count = prediction.shape[-2:], self.patch_factor
        if height % count or width % count:
            raise Refusal(f"patch_factor is {count}, which does not divide an image of {width}x{height}.")
        error = torch.sub(*full_precision(prediction, target))
        pieces = error.unflatten(3, (count, -1)).unflatten(2, (count, -1)).transpose(3, 4)
        power = torch.view_as_real(torch.fft.fft2(pieces, norm="ortho")).square().sum(-1)
        weight = power.detach() ** (self.alpha / 2)
        weight = weight.log1p() if self.log_matrix else weight
        largest = weight.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
        return (weight / largest * power).mean()
