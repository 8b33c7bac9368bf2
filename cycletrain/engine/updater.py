"""Several losses, several optimisers, one loss scale."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from cycletrain.distributed.averaging import average_gradients
from cycletrain.engine import internals
from cycletrain.engine.gradients import clip, separately, total_norm

# A GradScaler has no floor of its own: enough overflows take it to zero, and the next batch writes NaN.
MIN_LOSS_SCALE = 2.0**-14
_OUR_CALLERS = (__package__, "cycletrain.recipes.base")


@dataclass(frozen=True)
class StepReport:
    """What a step did. The values stay on the device, so reading them is the caller's choice."""

    applied: Tensor
    """0-d bool. False if some gradient was not finite, so that no optimiser moved."""

    grad_norms: dict[str, Tensor]
    """Each stepped owner's gradient norm, after unscaling and before clipping."""


class Updater:
    """Sends each loss to the optimisers that own it, then steps them all or none.

    An owner is a key of `optimizers`. `max_norm` limits each owner's gradient norm separately.
    """

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        *,
        scaler: GradScaler | None = None,
        max_norm: float | None = None,
    ) -> None:
        if not isinstance(optimizers, Mapping) or not optimizers:
            raise ValueError("Updater needs optimisers by name, such as {'generator': optimizer}.")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm is {max_norm}, but must be positive. Pass None for no clipping.")
        for owner, optimizer in optimizers.items():
            if internals.is_lightning_wrapper(optimizer):
                raise ValueError(
                    f"The optimiser of {owner!r} is Lightning's wrapper, whose every step changes the loss "
                    "scale. Make the Updater with cycletrain.lightning_updater."
                )
        self._optimizers = dict(optimizers)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_norm = max_norm
        self._pending: set[str] = set()
        # Where graphs were freed during this step and the one before, for the error that names both calls.
        self._freed: dict[str, None] = {}
        self._freed_before: dict[str, None] = {}
        self._last_step = ""
        self._instead_of_step: Callable[[], StepReport] | None = None
        self._refuse_shared_parameters()

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        """Add the gradient of `loss` to the owners' parameters, and to nothing else."""
        if not owners:
            raise ValueError(f"backward needs the owners that learn from this loss: {self._names()}.")
        call = _describe_call("backward", owners)
        owned = {owner: [p for p in self._parameters(owner) if p.requires_grad] for owner in owners}
        for owner, parameters in owned.items():
            _require_differentiable(loss, owner, parameters)
        inputs = [parameter for parameters in owned.values() for parameter in parameters]
        with self._differentiating(loss, call, retain_graph), separately(inputs):
            self._scale(loss).backward(inputs=inputs, retain_graph=retain_graph)
            for owner, parameters in owned.items():
                _require_reached(owner, [parameter.grad for parameter in parameters])
        self._pending.update(owners)

    def gradients(self, loss: Tensor, owner: str, *, retain_graph: bool = False) -> list[Tensor | None]:
        """The unscaled gradient of `loss` for each of the owner's parameters, in its optimiser's order.

        None stands for a parameter that is frozen or that the loss does not reach. No `.grad` changes.
        """
        call = _describe_call("gradients", (owner,))
        parameters = self._parameters(owner)
        inputs = [parameter for parameter in parameters if parameter.requires_grad]
        _require_differentiable(loss, owner, inputs)
        with self._differentiating(loss, call, retain_graph):
            found = torch.autograd.grad(
                self._scale(loss), inputs, retain_graph=retain_graph, allow_unused=True
            )
        _require_reached(owner, list(found))
        by_parameter: dict[Tensor, Tensor] = {
            parameter: grad for parameter, grad in zip(inputs, found, strict=True) if grad is not None
        }
        if self._scaler is not None:
            scale = internals.loss_scale(self._scaler)
            by_parameter = {key: grad / scale.to(grad.device) for key, grad in by_parameter.items()}
        return [by_parameter.get(parameter) for parameter in parameters]

    def step(self) -> StepReport:
        """Move every owner named since the last step, or none of them if any gradient is not finite."""
        if not self._pending:
            raise RuntimeError("step() has nothing pending. Call backward(loss, owner) before each step.")
        return self._step(self._scaler)

    def _step(self, scaler: GradScaler | None) -> StepReport:
        """`scaler` is None if the gradients are not scaled."""
        if self._instead_of_step is not None:
            return self._instead_of_step()
        self._refuse_shared_parameters()
        # In the constructor's order, which is the same on every rank.
        owned = {owner: self._parameters(owner) for owner in self._optimizers if owner in self._pending}
        optimizers = [self._optimizers[owner] for owner in owned]
        parameters = [parameter for group in owned.values() for parameter in group]

        with torch.no_grad(), without_autocast(parameters[0]):
            # Averaging comes first, so that one rank's overflow is seen by all.
            average_gradients([parameter for parameter in parameters if parameter.requires_grad])
            if scaler is not None:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
            self._before_moving(optimizers)
            norms = {owner: total_norm(group) for owner, group in owned.items()}
            applied = torch.stack([norm.to(parameters[0].device) for norm in norms.values()]).isfinite().all()
            if self._max_norm is not None:
                for owner, group in owned.items():
                    clip(group, norms[owner], self._max_norm)
            _step_if(applied, optimizers)
            if scaler is not None:
                update_scale(scaler)

        # Fused optimisers leave version counters alone, so a later backward through an earlier forward
        # would silently use the new weights. Counting the change makes that an error.
        torch.autograd.graph.increment_version([p for p in parameters if p.grad is not None])
        report = StepReport(applied, norms)
        self._after_moving(optimizers, report)
        for optimizer in optimizers:
            optimizer.zero_grad()
        torch.clear_autocast_cache()
        self._pending.clear()
        self._freed_before, self._freed = self._freed, {}
        self._last_step = _describe_call("step", ())
        return report

    def _before_moving(self, optimizers: list[Optimizer]) -> None:
        """The gradients are averaged and unscaled, and not yet clipped."""

    def _after_moving(self, optimizers: list[Optimizer], report: StepReport) -> None:
        """The gradients are about to be cleared."""

    def _names(self) -> str:
        return ", ".join(map(repr, self._optimizers))

    def _parameters(self, owner: str) -> list[Tensor]:
        # Read afresh each time, because parameter groups can be added while training.
        if not isinstance(owner, str) or owner not in self._optimizers:
            raise ValueError(f"Unknown owner {owner!r}. The owners are {self._names()}.")
        return [p for group in self._optimizers[owner].param_groups for p in group["params"]]

    def _refuse_shared_parameters(self) -> None:
        owners: dict[int, str] = {}
        for owner in self._optimizers:
            for parameter in self._parameters(owner):
                first = owners.setdefault(id(parameter), owner)
                if first != owner:
                    raise ValueError(
                        f"A parameter of shape {tuple(parameter.shape)} is in two optimisers, {first!r} and "
                        f"{owner!r}. Give shared parameters an owner of their own, and name it in each "
                        "backward that should train them."
                    )

    def _scale(self, loss: Tensor) -> Tensor:
        if self._scaler is None:
            return loss
        return self._scaler.scale(loss)

    @contextmanager
    def _differentiating(self, loss: Tensor, call: str, retain_graph: bool) -> Iterator[None]:
        """Run a backward pass outside autocast, and say which earlier call is to blame if it fails."""
        try:
            with without_autocast(loss):
                yield
        except RuntimeError as error:
            if internals.FREED_GRAPH in str(error):
                earlier = " or ".join(self._freed or self._freed_before) or "a backward outside this Updater"
                raise RuntimeError(
                    f"{call} goes through a graph that was freed by {earlier}. "
                    "Pass retain_graph=True to the earlier call, or detach what the two losses share."
                ) from error
            if internals.MODIFIED_IN_PLACE in str(error) and self._last_step:
                raise RuntimeError(
                    f"{call} needs a tensor that has changed since its forward pass. If {self._last_step} "
                    "came in between, finish every backward before it, or run the forward again after it. "
                    f"PyTorch says: {error}"
                ) from error
            if internals.DONATED_BUFFERS in str(error):
                raise RuntimeError(
                    f"{call} retains the graph of a compiled network, whose backward was built to run once. "
                    "Set torch._functorch.config.donated_buffer = False before the first forward pass."
                ) from error
            raise
        if not retain_graph:
            self._freed[call] = None


def update_scale(scaler: GradScaler) -> None:
    scaler.update()
    internals.loss_scale(scaler).clamp_(min=MIN_LOSS_SCALE)


def _step_if(applied: Tensor, optimizers: list[Optimizer]) -> None:
    if all(map(internals.can_skip_on_device, optimizers)):
        overflow = applied.logical_not().float()
        for optimizer in optimizers:
            internals.step_unless(overflow, optimizer)
    elif applied.item():
        for optimizer in optimizers:
            optimizer.step()


@contextmanager
def without_autocast(tensor: Tensor) -> Iterator[None]:
    with ExitStack() as stack:
        for device in {"cpu", "cuda", tensor.device.type}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _describe_call(method: str, owners: tuple[str, ...]) -> str:
    """Name the Updater call in progress, at its place in the caller's file."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") in _OUR_CALLERS:
        frame = frame.f_back
    place = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return f"{method}({', '.join(map(repr, owners))}){place}"


def _require_differentiable(loss: Tensor, owner: str, trainable: list[Tensor]) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {type(loss).__name__}"
        raise ValueError(f"The loss of {owner!r} must be a scalar tensor, but {found}.")
    if not trainable:
        raise ValueError(f"The loss reaches none of the parameters of {owner!r}: they are all frozen.")
    if not loss.requires_grad:
        raise ValueError(
            f"The loss reaches none of the parameters of {owner!r}: it has no graph. "
            "Look for detach(), item() or no_grad() on its way."
        )


def _require_reached(owner: str, grads: list[Tensor | None]) -> None:
    if all(grad is None for grad in grads):
        raise ValueError(
            f"The loss reaches none of the parameters of {owner!r}. "
            "Check the owner's name, and look for a detach() between that network and the loss."
        )
