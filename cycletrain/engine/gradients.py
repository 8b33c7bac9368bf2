"""Arithmetic on the `.grad` of many parameters at once, none of which waits for the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cycletrain.engine.internals import foreach_add_, foreach_mul_, foreach_norm


@contextmanager
def separately(parameters: list[Tensor]) -> Iterator[None]:
    """Inside, `.grad` holds only new gradients. They join the earlier ones on success, or are dropped."""
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    except BaseException:
        for parameter, grad in zip(parameters, earlier, strict=True):
            parameter.grad = grad
        raise
    sums, additions = [], []
    for parameter, grad in zip(parameters, earlier, strict=True):
        if grad is None:
            continue
        if parameter.grad is None:
            parameter.grad = grad
        elif grad.is_sparse:
            parameter.grad = parameter.grad + grad
        else:
            sums.append(grad)
            additions.append(parameter.grad)
            parameter.grad = grad
    if sums:
        with torch.no_grad():
            foreach_add_(sums, additions)


def total_norm(parameters: list[Tensor]) -> Tensor:
    """The L2 norm over all gradients, which is finite only if every one of them is."""
    grads = _dense_values(parameters)
    device = parameters[0].device
    if not grads:
        return torch.zeros((), device=device)
    # Summed in float64, so that the square of a large but finite gradient is not taken for an overflow.
    wide = torch.float32 if device.type == "mps" else torch.float64
    norm = torch.stack([norm.to(device) for norm in foreach_norm(grads, wide)]).norm()
    return norm.to(torch.promote_types(grads[0].dtype, torch.float32))


def clip(parameters: list[Tensor], norm: Tensor, max_norm: float) -> None:
    """Scale the gradients down as `torch.nn.utils.clip_grad_norm_` does, sparse ones included."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in _dense_values(parameters):
        by_device.setdefault(grad.device, []).append(grad)
    for device, grads in by_device.items():
        foreach_mul_(grads, factor.to(device))


def _dense_values(parameters: list[Tensor]) -> list[Tensor]:
    """Real, dense views of the gradients."""
    values = []
    for parameter in parameters:
        grad = parameter.grad
        if grad is None:
            continue
        if grad.is_sparse:
            parameter.grad = grad.coalesce()
            grad = parameter.grad.values()
        values.append(torch.view_as_real(grad) if grad.is_complex() else grad)
    return values
