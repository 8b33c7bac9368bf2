"""A loss on colour alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.similarity import full_precision
from cycletrain.losses.arguments import known_criterion, mean_penalty, require_images, whole_number


class ColorLoss(nn.Module):
    """The error in Cb and Cr (BT.601, studio range), after averaging blocks of `scale` pixels a side."""

    def __init__(self, criterion: str = "l1", scale: int = 4) -> None:
        super().__init__()
        self.criterion, self.scale = known_criterion(criterion), whole_number("scale", scale)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_images("ColorLoss", prediction, self.scale)
        if prediction.shape[1] == 1:
            raise Refusal("ColorLoss has no colour to compare in luma. Set color=rgb, or its weight to 0.")
        red, green, blue = F.avg_pool2d(torch.sub(*full_precision(prediction, target)), self.scale).unbind(1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        chroma = torch.stack([(blue - luma) / 1.772, (red - luma) / 1.402]) * (224 / 255)
        return mean_penalty(self.criterion, chroma)
