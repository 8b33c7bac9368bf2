"""Muon (Jordan et al. 2024) for convolutional networks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from cycletrain.engine.internals import SkippingOptimizer, foreach_add_, foreach_copy_, foreach_mul_
from cycletrain.errors import Refusal

# The published quintic, which drives singular values to about 1 in few iterations rather than exactly.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


class Muon(SkippingOptimizer):
    """Hidden weights move by their orthogonalised momentum; all other parameters move by Adam.

    Hidden weights are those with two or more dimensions, except the first and the last. Their update is
    scaled to the size of Adam's (Liu et al. 2025), so one `lr` serves both, and only they decay.

    `torch.optim.Muon` takes matrices alone, goes through them one by one, and cannot skip on the device.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        adam_factor: float = 1.0,
    ) -> None:
        if not 0 <= momentum < 1:
            raise Refusal(f"momentum is {momentum!r}, but must be from 0 to below 1.")
        for name, value in (("lr", lr), ("weight_decay", weight_decay), ("adam_factor", adam_factor)):
            if not 0 <= value < math.inf:
                raise Refusal(f"{name} is {value!r}, but must be a number of at least 0.")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "adam_factor": adam_factor}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch leaves a loaded `step` on the host, where the fused kernel cannot use it."""
        super().__setstate__(state)
        for parameter, own in self.state.items():
            if "step" in own:
                own["step"] = own["step"].to(parameter.device)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("Muon takes no closure.")
        for group in self.param_groups:
            hidden = {id(weight) for weight in [p for p in group["params"] if p.dim() > 1][1:-1]}
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others: list[Tensor] = []
            for parameter in group["params"]:
                if parameter.grad is not None:
                    (by_shape[parameter.shape] if id(parameter) in hidden else others).append(parameter)
            for weights in by_shape.values():
                self._muon_step(weights, group)
            if others:
                self._adam_step(others, group)

    def _muon_step(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Weights of one shape go as one batch of matrices."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        # Orthogonalising ignores the order of columns, so they are taken as they lie in memory.
        last = weights[0].dim() == 4 and weights[0].is_contiguous(memory_format=torch.channels_last)

        def views(tensors: Iterable[Any]) -> list[Tensor]:
            return [tensor.movedim(1, -1) if last else tensor for tensor in tensors]

        momenta = views(self.state[weight]["momentum"] for weight in weights)
        grads, before = torch.stack(views(weight.grad for weight in weights)), torch.stack(momenta)
        rate = group["lr"]
        if self.overflow is not None:
            # With the momentum in the gradient's place and a rate of zero, nothing below changes anything.
            grads = torch.where(self.overflow.bool(), before, grads)
            rate = rate * (1 - self.overflow.to(grads.dtype))
        after = before.lerp(grads, 1 - group["momentum"])
        foreach_copy_(momenta, list(after))

        matrices = grads.lerp(after, group["momentum"]).flatten(2)
        moves = _orthogonalise(matrices) * (-0.2 * math.sqrt(max(matrices.shape[1:])) * rate)
        if group["weight_decay"]:
            foreach_mul_(weights, 1 - rate * group["weight_decay"])
        foreach_add_(views(weights), list(moves.reshape(grads.shape)))

    def _adam_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    step=torch.zeros((), device=parameter.device, dtype=torch.float32),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
        grads: list[Any] = [parameter.grad for parameter in parameters]
        means, squares, steps = (
            [self.state[parameter][key] for parameter in parameters]
            for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            *(parameters, grads, means, squares, [], steps),
            fused=True,
            found_inf=self.overflow,
            lr=group["lr"] * group["adam_factor"],
            beta1=0.9,
            beta2=0.99,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations on a batch of matrices."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x
