"""Earlier fakes for a critic to learn from (Shrivastava et al. 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from cycletrain.data.draws import Draws
from cycletrain.errors import require_counts


class ImageHistory(nn.Module):
    """Keeps `size` images, rounded up to whole batches. Once full, it swaps half of those it is shown.

    Each place in the batch has its own slots, so micro-batches and ranks see what one whole batch would.
    """

    images: Tensor
    counts: Tensor

    def __init__(self, size: int = 50) -> None:
        super().__init__()
        require_counts(0, size=size)
        self.size = size
        self.register_buffer("images", torch.zeros(0))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_take_shapes)

    @torch.no_grad()
    def forward(self, fakes: Tensor, draws: Draws) -> Tensor:
        """`draws` is the recipe's `self.draws(fakes)`. The result has no graph."""
        if not self.size:
            return fakes.detach()
        slots = -(-self.size // draws.batch_size)
        if not len(self.images):
            self.images = fakes.new_zeros(
                (draws.batch_size, slots, *fakes.shape[1:]), dtype=self.images.dtype
            )
            self.counts = self.counts.new_zeros(draws.batch_size)
        places, new = draws.places, fakes.to(self.images.dtype)
        count = self.counts[places]
        filling = count < slots
        swapping = ~filling & (draws.uniform("swap") < 0.5)
        slot = torch.where(filling, count, (draws.uniform("slot") * slots).long())
        old, per_image = self.images[places, slot], (-1, *[1] * (fakes.dim() - 1))
        # An overflow must not stay, to spoil later steps.
        keeping = (filling | swapping) & new.flatten(1).isfinite().all(1)
        self.images[places, slot] = torch.where(keeping.view(per_image), new, old)
        self.counts[places] = count + (filling & keeping)
        return torch.where(swapping.view(per_image), old, new)


def _take_shapes(history: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in list(history.named_buffers()):
        if prefix + name in state:
            history.register_buffer(name, buffer.new_zeros(state[prefix + name].shape))
