"""Gradient averaging for several processes, in place of the DDP wrapper, which rejects our backwards."""

from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor


def _alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def average_(values: Tensor) -> Tensor:
    if not _alone():
        dist.all_reduce(values.div_(dist.get_world_size()))
    return values


def average_gradients(parameters: list[Tensor]) -> None:
    """Replace each gradient by its mean over all ranks, in one flat buffer. One process: do nothing."""
    if _alone():
        return
    if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
        raise ValueError(
            "Sparse gradients cannot be averaged across ranks. Make the layer with sparse=False."
        )
    dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32)
    sizes = [parameter.numel() for parameter in parameters]

    # The buffer ends with one flag per parameter, because a rank's batch may not have reached them all.
    flat = torch.zeros(sum(sizes) + len(sizes), dtype=dtype, device=parameters[0].device)
    *slots, reached = flat.split([*sizes, len(sizes)])
    reached.fill_(1)
    for index, (parameter, slot) in enumerate(zip(parameters, slots, strict=True)):
        if parameter.grad is None:
            reached[index] = 0
        else:
            slot.view(parameter.shape).copy_(parameter.grad)
    average_(flat)

    for index, (parameter, slot) in enumerate(zip(parameters, slots, strict=True)):
        if parameter.grad is None and reached[index]:
            parameter.grad = torch.empty_like(parameter)
        if parameter.grad is not None:
            parameter.grad.copy_(slot.view(parameter.shape))
