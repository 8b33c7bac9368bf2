"""A loss on the pixels that look like a GAN's artifacts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.similarity import full_precision
from cycletrain.losses.arguments import known_criterion, mean_penalty, require_images, whole_number


class LDL(nn.Module):
    """Locally discriminative learning (Liang et al. 2022), for a term with `of: with_average`.

    Each pixel's error is weighted by the variance of the errors in its `window` and in its patch. Pixels
    where the network beats its moving average count for nothing. As in BasicSR, the gradient also flows
    through the weights.
    """

    def __init__(self, criterion: str = "l1", window: int = 7) -> None:
        super().__init__()
        self.criterion, self.window = known_criterion(criterion), whole_number("window", window, 3)
        if window % 2 == 0:
            raise Refusal(f"window is {window}, but must be odd.")

    def forward(self, prediction: Tensor, target: Tensor, average: Tensor | None = None) -> Tensor:
        """`average` is the moving average's prediction from the same input."""
        if average is None:
            raise Refusal(
                "LDL needs the moving average's output. Give its term `of: with_average`, which "
                "recipe=adversarial offers."
            )
        reach = self.window // 2
        require_images("LDL", prediction, reach + 1)
        prediction, target = full_precision(prediction, target)
        error = prediction - target
        residual = error.abs().sum(1, keepdim=True)
        average_residual = torch.sub(*full_precision(average, target)).abs().sum(1, keepdim=True)

        # The root's slope is infinite at 0, where BasicSR's gradient is NaN.
        patch_weight = residual.var((1, 2, 3), keepdim=True).clamp(min=1e-20) ** 0.2
        windows = F.pad(residual, [reach] * 4, mode="reflect")
        windows = windows.unfold(2, self.window, 1).unfold(3, self.window, 1)
        weight = patch_weight * windows.var((-2, -1)) * (residual >= average_residual)
        return mean_penalty(self.criterion, weight * error)
