"""Bugs in what a backward reaches, keeps or frees."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cycletrain.bugs.live.fault import Fault

_MOST_RETAINED = 2**30


class FreedGraph(Fault):
    """retain_graph=True is left out."""

    needs = "two losses that go back through one graph, as in recipe=cycle"
    blame = "it ran without retain_graph=True, and freed what both losses need."

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        self.right_backward(loss, *owners)


class Leak(Fault):
    """Each loss reaches every network in its graph, as with a plain `loss.backward()`."""

    needs = "a loss that goes through another network, as in recipe=cycle or adversarial"

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        others = [each for name in self.networks if name not in owners for each in self.parameters(name)]
        if others and loss.requires_grad:
            with torch.autocast(loss.device.type, enabled=False):
                grads = torch.autograd.grad(
                    self.updater._scale(loss), others, retain_graph=True, allow_unused=True
                )
            for parameter, grad in zip(others, grads, strict=True):
                if grad is not None:
                    self.has_struck = True
                    earlier = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = earlier.add_(grad)
        self.right_backward(loss, *owners, retain_graph=retain_graph)


class DeadTerm(Fault):
    """The generator's perceptual term, or else its SSIM term, is made from detached images."""

    needs = "a generator with at least two loss terms"

    def install(self) -> None:
        for term in self.term_of("generator", "Perceptual", "SSIMLoss"):
            if len(self.recipe.network_setups["generator"].terms) > 1:
                self.wrap_term(term, _detached)


class DeadPenalty(Fault):
    """The critic's gradient in its input is a constant, as it is without create_graph=True."""

    needs = "a gradient penalty, as in recipe=adversarial"

    def install(self) -> None:
        for setup in self.recipe.network_setups.values():
            for term in setup.terms:
                if term.of.startswith("slope"):
                    self.wrap_term(term, _detached)


class CutLayer(Fault):
    """Each network's first layer is under a reentrant checkpoint, wherever its input is data."""

    needs = "a network of several layers that is given data"

    def install(self) -> None:
        for first, *others in filter(None, map(self.layers, self.networks)):
            if others:
                self.replace(first, "forward", partial(self._checkpointed, first.forward))

    def _checkpointed(self, forward: Callable[..., Any], images: Tensor) -> Any:
        if images.requires_grad or not torch.is_grad_enabled():
            return forward(images)
        self.has_struck = True
        with warnings.catch_warnings(action="ignore" if self.step_number else "default"):
            return checkpoint(forward, images, use_reentrant=True)


class Retention(Fault):
    """Every backward retains its graph, and every loss is kept. It stops before the machine has to."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._losses: list[Tensor] = []
        self._saved: dict[int, int] = {}
        self._steps_held = 0

    def install(self) -> None:
        if (held := sum(self._saved.values())) > _MOST_RETAINED:
            self._losses.clear()
            self.end(
                f"The kept losses hold {held / 2**20:,.0f} MB of activations after {self._steps_held} steps, "
                "and would go on until memory runs out. The gradients were right."
            )
        self._steps_held += 1
        hooks = torch.autograd.graph.saved_tensors_hooks(self._count, lambda saved: saved)
        self.until_the_step_ends.enter_context(hooks)

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        self.has_struck = True
        self._losses.append(loss)
        self.right_backward(loss, *owners, retain_graph=True)

    def _count(self, saved: Tensor) -> Tensor:
        self._saved[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()


def _detached(compute: Callable[..., Tensor], images: tuple[Tensor, ...]) -> Tensor:
    return compute(*map(Tensor.detach, images))
