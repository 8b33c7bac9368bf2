"""A logged loss keeps its whole graph alive, so memory grows with every step.

The loop keeps each step's loss for a later average. The loss holds its graph, and because the last backward
retained that graph, the graph still holds its activations. The gradients are right until memory runs out.
retain_graph=True alone does no harm: something must also hold the loss.

Kind: graph-retention
Fix: Keep loss.detach() or loss.item(), and do not retain the graph in the last backward.
Numbers: The bytes of losses and activations that are still alive after each step.
Report: https://github.com/boschresearch/Continuous-Recurrent-Units/pull/4
"""

import weakref

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 8, 0.1


def setup() -> tuple[nn.Sequential, Tensor]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)).to(DEVICE, torch.float32)
    return network, torch.randn(16, 2).to(DEVICE, torch.float32)


def train(keep_graph: bool) -> list[float]:
    network, batch = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    history: list[Tensor] = []
    alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def step() -> None:
        optimizer.zero_grad()
        hidden = network[:2](batch)
        error, sparsity = (network[2](hidden) - batch).square().mean(), hidden.abs().mean()
        error.backward(retain_graph=True)
        sparsity.backward(retain_graph=keep_graph)
        optimizer.step()
        history.append(error if keep_graph else error.detach())
        alive.update([hidden.untyped_storage(), error.untyped_storage()])

    sizes = []
    for _ in range(STEPS):
        step()
        sizes.append(float(sum(storage.nbytes() for storage in alive)))
    return sizes


def broken() -> list[float]:
    return train(keep_graph=True)


def fixed() -> list[float]:
    return train(keep_graph=False)


def true() -> list[float]:
    """By counting: the history needs one float32 for each step."""
    return [float(steps * torch.float32.itemsize) for steps in range(1, STEPS + 1)]


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
