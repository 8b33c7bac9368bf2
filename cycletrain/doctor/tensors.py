"""Finding and measuring tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for each in value if not isinstance(each, int | float) for tensor in tensors_in(each)]


def norm(tensor: Tensor) -> Tensor:
    """In float64, so that it is finite exactly when every element is."""
    values = tensor.detach()
    if values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return torch.linalg.vector_norm(values.float() if values.is_mps else values.double())


def read(scalars: Iterable[Tensor]) -> list[float]:
    """With one wait for the device."""
    values = list(scalars)
    return torch.stack([value.to(values[0]) for value in values]).tolist() if values else []


def world_size() -> int:
    """0 without a process group."""
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if joined else 0


def address(tensor: Tensor) -> int:
    """0 for a tensor that has no plain memory of its own."""
    plain = not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.data_ptr() if plain else 0
