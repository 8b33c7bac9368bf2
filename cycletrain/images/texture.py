"""How far two images differ in their amount of detail, wherever exactly that detail lies."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cycletrain.images.similarity import full_precision

LEAST_SIDE = 16
WINDOWS = (8, 4, 2)
"""One for each octave, in that octave's own pixels."""
FAINT = 0.007
"""Detail that is fainter than about two grey levels counts for little."""
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def texture_distance(prediction: Tensor, target: Tensor, contrasts: Sequence[float] = (1, 1, 1)) -> Tensor:
    """The mean squared log ratio of the detail in each 8 px window, by direction and octave.

    It is 0 where the prediction has `contrasts` times the target's detail, from the finest octave on.
    """
    with torch.autocast(prediction.device.type, enabled=False):
        # Of brightness alone, or coloured speckle would pass for detail.
        pair = [image.mean(1, keepdim=True) for image in full_precision(prediction, target)]
        distances = []
        for window, contrast in zip(WINDOWS, contrasts, strict=True):
            ours, theirs = (_amounts(image, window) for image in pair)
            ratio = (ours + FAINT) / (contrast * theirs + FAINT)
            distances.append(ratio.log().square().mean())
            pair = [F.avg_pool2d(image, 2) for image in pair]
        return torch.stack(distances).mean()


def shifted(image: Tensor, down: int, across: int) -> Tensor:
    """Each pixel's neighbour in that direction, without the outermost pixels."""
    height, width = image.shape[-2:]
    return image[..., 1 + down : height - 1 + down, 1 + across : width - 1 + across]


def _amounts(image: Tensor, window: int) -> Tensor:
    """The mean size of the first and second differences in each direction, in windows that half overlap."""
    centre, differences = shifted(image, 0, 0), []
    for down, across in _DIRECTIONS:
        ahead, behind = shifted(image, down, across), shifted(image, -down, -across)
        length = math.hypot(down, across)
        differences += [(ahead - centre) / length, (ahead + behind - 2 * centre) * (0.6 / length)]
    return F.avg_pool2d(F.avg_pool2d(torch.cat(differences, 1).abs(), window // 2), 2, stride=1)
