"""What a recipe is given for each network that it trains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.errors import Refusal


class Term(nn.Module):
    """One weighted loss. `of` names the pair of images, among those the recipe offers, that it compares."""

    def __init__(
        self, name: str, loss: Callable[..., Tensor], weight: float, of: str, every: int = 1
    ) -> None:
        super().__init__()
        self.name, self.loss, self.weight, self.of, self.every = name, loss, weight, of, every

    def is_due(self, step: int) -> bool:
        """A lazy term is computed at one step in `every`, where it counts `every` times."""
        return step % self.every == 0

    def forward(self, *images: Tensor) -> Tensor:
        """The unweighted value. Other libraries' losses are unsafe in half precision, so all get fp32."""
        with torch.autocast(images[0].device.type, enabled=False):
            value = self.loss(
                *(image.to(torch.promote_types(image.dtype, torch.float32)) for image in images)
            )
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise Refusal(f"The loss term {self.name!r} must return a scalar tensor, but returned {found}.")
        return value.reshape(())


@dataclass(frozen=True)
class Learner:
    network: nn.Module
    terms: list[Term]
    make_optimizer: Callable[[Iterable[nn.Parameter]], Optimizer]
    learning_rate: Callable[[int], float]
    """For the batch that follows this many finished ones."""
