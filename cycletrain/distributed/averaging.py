"""Gradient averaging for several processes, in place of the DDP wrapper, which rejects our backwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

# Not a ContextVar, which the threads of a backward pass would not see.
_stand_ins: list[Callable[[Tensor], None]] = []


def _alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


@contextmanager
def withholding_averages(instead: Callable[[Tensor], None] = lambda _: None) -> Iterator[None]:
    """For trials and captures, in which a rank may fail without leaving the others waiting for it."""
    _stand_ins.append(instead)
    try:
        yield
    finally:
        _stand_ins.pop()


def average_(values: Tensor) -> Tensor:
    if _alone():
        return values
    if _stand_ins:
        _stand_ins[-1](values)
    else:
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
            reached[index].zero_()
        else:
            slot.view(parameter.shape).copy_(parameter.grad)
    average_(flat)

    for index, (parameter, slot) in enumerate(zip(parameters, slots, strict=True)):
        # A step that can be captured takes the same branches on every rank, so it need not read the flag.
        if parameter.grad is None and not _stand_ins and reached[index]:
            parameter.grad = torch.empty_like(parameter)
        if parameter.grad is not None:
            parameter.grad.copy_(slot.view(parameter.shape))
