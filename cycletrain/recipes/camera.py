"""What the recipes that learn a degradation share: the degenerator and the noise, acting as one camera."""

import torch
from torch import Tensor

from cycletrain.images.pixels import trim
from cycletrain.recipes.base import Recipe


def blur(recipe: Recipe, hr: Tensor) -> Tensor:
    """The noiseless LR of the patch inside the margin, which keeps the degenerator's padding out of it."""
    return trim(recipe.degenerator(hr), recipe.margin)


def kernel_of(recipe: Recipe) -> tuple[Tensor, ...]:
    kernel = getattr(recipe.degenerator, "kernel", None)
    return (kernel,) if isinstance(kernel, Tensor) else ()


def add_noise(recipe: Recipe, clean: Tensor, name: str) -> Tensor:
    """Each `name` has noise of its own."""
    white = recipe.draws(clean).normal(name, *clean.shape[1:]).to(clean.dtype)
    noise = recipe.noise(clean, white)
    recipe.tally.add({"noise/sigma": 255 * noise.detach().float().std()})
    return (clean + noise).clamp(0, 1)


@torch.no_grad()
def make_pair(recipe: Recipe, extra_hr: Tensor) -> tuple[Tensor, Tensor]:
    """LR as the camera would give it, and the HR inside the margin."""
    lr = add_noise(recipe, blur(recipe, extra_hr), "extra")
    scale = extra_hr.shape[-1] // (lr.shape[-1] + 2 * recipe.margin)
    return lr, trim(extra_hr, recipe.margin * scale)
