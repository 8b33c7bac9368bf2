"""Bugs in a custom backward. Each is put where it leaves the forward's values as they were."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cycletrain.bugs import mxnet_15120
from cycletrain.bugs.live.fault import Fault


class WrongSecondDerivative(Fault):
    """The critic's scores pass through exp and the catalogue's own log."""

    needs = "a gradient penalty, as in recipe=adversarial"
    log: type[torch.autograd.Function] = mxnet_15120.Broken

    def install(self) -> None:
        for name, network in self.networks.items():
            if any(term.of.startswith("slope") for term in self.recipe.network_setups[name].terms):
                self.has_struck = True
                self.until_the_step_ends.enter_context(network.register_forward_hook(self._through_log))

    def _through_log(self, _: nn.Module, __: Any, scores: Tensor) -> Tensor:
        return scores.detach() + self.log.apply((scores - scores.detach()).exp())


class _Consuming(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.convolution = output.shape
        return output.clone()

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> Tensor:
        head = head.reshape(ctx.convolution)
        del ctx.convolution
        return head


class ConsumedState(Fault):
    """The backward of each network's last layer gives away its description."""

    needs = "two losses that go back through one graph, as in recipe=cycle"
    blame = "the layer's backward gave away its saved state there."

    def install(self) -> None:
        for *_, last in filter(None, map(self.layers, self.networks)):
            hook = last.register_forward_hook(lambda _, __, output: _Consuming.apply(output))
            self.until_the_step_ends.enter_context(hook)


class _Ignoring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return value.clone()

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None]:
        return torch.full_like(head, ctx.weight), None


class IgnoredHead(Fault):
    """The generator's SSIM term hands on a ready-made gradient, which is right without a loss scale."""

    needs = "a generator with a loss term"

    def install(self) -> None:
        self.lend_a_loss_scale()
        for term in self.term_of("generator", "SSIMLoss"):
            self.wrap_term(term, partial(self._ready_made, term.weight * term.every))

    def _ready_made(self, weight: float, compute: Any, images: tuple[Tensor, ...]) -> Tensor:
        return _Ignoring.apply(compute(*images), weight / self.recipe.updater.parts)


class WrittenTwice(Fault):
    """The backward of each network's last layer adds to its kernel's `.grad`, and returns that too."""

    needs = "a network with a weight matrix or kernel"

    def install(self) -> None:
        for *_, last in filter(None, map(self.layers, self.networks)):
            kernel = next(each for each in last.parameters(recurse=False) if each.dim() > 1)
            self.until_the_step_ends.enter_context(kernel.register_hook(partial(self._write, kernel)))

    def _write(self, kernel: Tensor, grad: Tensor) -> Tensor:
        self.has_struck = True
        kernel.grad = (torch.zeros_like(kernel) if kernel.grad is None else kernel.grad).add_(grad)
        return kernel.grad.clone()
