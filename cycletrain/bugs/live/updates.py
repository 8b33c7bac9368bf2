"""Bugs between the backward and the optimiser's step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cycletrain.bugs.live.fault import Fault

_TWO_AT_ONCE = "two networks that move in one step, as in recipe=cycle"
_OVERFLOW_EVERY = 10


class UncheckedNaN(Fault):
    """Halfway through the run, the generator's SSIM term is a fractional power of a negative number."""

    needs = "a generator with a loss term"

    def install(self) -> None:
        self._poisoned = False
        for term in self.term_of("generator", "SSIMLoss"):
            self.wrap_term(term, self._negative_once)

    def _negative_once(self, compute: Callable[..., Tensor], images: tuple[Tensor, ...]) -> Tensor:
        self._poisoned = self.step_number >= self.steps // 2
        return (-compute(*images).abs()) ** 0.3 if self._poisoned else compute(*images)

    def step(self) -> Any:
        if not (self._poisoned and "generator" in self.pending):
            return self.right_step()
        self.recipe.owned_optimizers["generator"].step()
        weights = torch.cat([each.flatten() for each in self.parameters("generator")])
        self.end(
            f"One batch's loss was NaN, and nothing checked it. Now {int(weights.isnan().sum()):,} of the "
            f"generator's {len(weights):,} weights are NaN, for good."
        )


class Uncovered(Fault):
    """The networks other than the first never get to apply their gradients."""

    needs = "two networks, as in recipe=cycle"

    def step(self) -> Any:
        for name in set(self.pending) & set(list(self.networks)[1:]):
            self.has_struck = True
            for parameter in self.parameters(name):
                parameter.grad = torch.zeros_like(parameter)
        return self.right_step()


class PartialStep(Fault):
    """At one step in ten, the first network alone is skipped, as a GradScaler does when it overflows."""

    needs = _TWO_AT_ONCE

    def step(self) -> Any:
        if len(self.pending) > 1 and self.step_number % _OVERFLOW_EVERY == 0:
            self.has_struck, skipped = True, self.pending[0]
            self.networks[skipped].zero_grad()
            self.updater._pending.remove(skipped)
        return self.right_step()


class ChangedScale(Fault):
    """The loss scale doubles before the generator's gradient is unscaled, at every step."""

    needs = _TWO_AT_ONCE

    def step(self) -> Any:
        if len(self.pending) > 1:
            self.has_struck = True
            for grad in _gradients(self.parameters(self.pending[0])):
                grad.div_(2)
        return self.right_step()


class ClippedWhileScaled(Fault):
    """Gradients are clipped to max_norm while they still carry the loss scale."""

    needs = "a max_norm"

    def install(self) -> None:
        self.lend_a_loss_scale()

    def step(self) -> Any:
        for name in self.pending if self.updater._max_norm else ():
            self.has_struck = True
            nn.utils.clip_grad_norm_(self.parameters(name), self.updater._max_norm)
        return self.right_step()


class ClearedEarly(Fault):
    """The first network's gradients are cleared just before its step."""

    def step(self) -> Any:
        for name in set(self.pending) & set(list(self.networks)[:1]):
            self.has_struck = True
            self.networks[name].zero_grad(set_to_none=False)
        return self.right_step()


class Unclipped(Fault):
    """Clipping comes too late for the step."""

    needs = "a max_norm"

    def install(self) -> None:
        self.has_struck |= self.updater._max_norm is not None
        self.replace(self.updater, "_max_norm", None)


class SteppedTwice(Fault):
    """Every update is made a second time."""

    def step(self) -> Any:
        self.has_struck = True
        before = {each: each.detach().clone() for name in self.pending for each in self.parameters(name)}
        report = self.right_step()
        for parameter, old in before.items():
            parameter.data.add_(parameter.data - old)
        return report


class RoundedWeights(Fault):
    """After every step the weights hold only what bfloat16 can."""

    def step(self) -> Any:
        self.has_struck = True
        parameters = [each for name in self.pending for each in self.parameters(name)]
        report = self.right_step()
        for parameter in parameters:
            parameter.data.copy_(parameter.data.bfloat16())
        return report


class StaleCache(Fault):
    """Every forward sees the weights that the run began with, as under one autocast around the loop."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._other = {
            each: each.detach().clone() for name in self.networks for each in self.parameters(name)
        }

    def install(self) -> None:
        self._swap()
        self.until_the_step_ends.callback(self._swap)

    def step(self) -> Any:
        self.has_struck = True
        self._swap()
        try:
            return self.right_step()
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, other in self._other.items():
            parameter.data, self._other[parameter] = other, parameter.data


class StaleGradient(Fault):
    """Gradients are cleared once in two steps."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._left: dict[Tensor, Tensor] = {}

    def step(self) -> Any:
        self.has_struck = True
        for parameter in (each for name in self.pending for each in self.parameters(name)):
            left = self._left.pop(parameter, None)
            if parameter.grad is not None and self.step_number % 2 == 0:
                self._left[parameter] = parameter.grad.clone()
            elif parameter.grad is not None and left is not None:
                parameter.grad += left
        return self.right_step()


class EarlyStep(Fault):
    """Each network steps just before the next one's backward."""

    needs = "precision=fp32, and a loss that goes through a network whose own backward came first"
    blame = "its optimiser stepped in between, and changed weights that the graph had saved."

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        if set(self.pending) - set(owners):
            self.step_early()
        self.right_backward(loss, *owners, retain_graph=retain_graph)

    def step_early(self) -> None:
        self.right_step()


class EarlyFusedStep(EarlyStep):
    """And autograd is not told. Saved tensors that come through a hook are not checked for changes."""

    def install(self) -> None:
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        self.until_the_step_ends.enter_context(hooks)

    def step_early(self) -> None:
        self.has_struck |= not torch.is_autocast_enabled(self.recipe.device.type)
        self.right_step()


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]
