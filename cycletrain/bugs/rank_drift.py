"""Gradients taken with autograd.grad are never averaged, so the ranks drift apart.

autograd.grad is a common way to give each network the gradient of its own loss only. But
DistributedDataParallel averages a gradient as backward adds it to .grad, and autograd.grad never does that.
Nothing raises. Each rank trains a model of its own, on its share of the data.

Kind: rank-drift
Fix: Use backward, or average the gradients yourself with all_reduce before the step.
Numbers: Rank 0's weights (2), then rank 1's (2), after the last step.
Report: https://pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html
"""

import os
import socket
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, RANKS = 5, 0.1, 2


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source, target = (torch.randn(RANKS, 4, width).to(DEVICE, torch.float64) for width in (2, 1))
    return network, source, target


def train(rank: int, use_backward: bool) -> list[float]:
    network, source, target = setup()
    wrapped = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(wrapped.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = mse_loss(wrapped(source[rank]), target[rank])
        if use_backward:
            loss.backward()
        else:
            (network.weight.grad,) = torch.autograd.grad(loss, network.weight)
        optimizer.step()
    return network.weight.flatten().tolist()


def join_group(rank: int, work: Callable[[int], list[float]], folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # The loopback interface.
    meeting = (folder / "meeting").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(minutes=2), world_size=RANKS, rank=rank)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_every_rank(work: Callable[[int], list[float]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        spawn(join_group, (work, Path(folder)), RANKS)
        return [number for rank in range(RANKS) for number in torch.load(Path(folder, f"{rank}.pt"))]


def broken() -> list[float]:
    return on_every_rank(partial(train, use_backward=False))


def fixed() -> list[float]:
    return on_every_rank(partial(train, use_backward=True))


@torch.no_grad()
def true() -> list[float]:
    """By hand, in one process that sees all the data."""
    network, source, target = setup()
    for _ in range(STEPS):
        network.weight.sub_(RATE * (2 * (network(source) - target) * source).mean((0, 1)))
    return network.weight.flatten().tolist() * RANKS


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
