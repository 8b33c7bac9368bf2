"""The loss scale is updated while a second optimiser's gradients still carry the old one.

Both networks get their gradients at one scale. The loop then updates the scale after each optimiser's step,
as Lightning's wrapped optimisers do. Whenever the first update changes the scale, the second optimiser
divides by the wrong number: its gradient is halved after growth, and doubled after an overflow. Here the
scale grows at every update, so that every step shows it.

Kind: scale-changed-between-steps
Fix: Call scaler.update() once, after every optimiser with scaled gradients has stepped.
Numbers: The gradient that the second optimiser applies at the last step.
Report: https://pytorch.org/docs/stable/notes/amp_examples.html#working-with-multiple-models-losses-and-optimizers
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup(dtype: torch.dtype = torch.float32) -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    degenerator = nn.Linear(2, 1, bias=False).to(DEVICE, dtype)
    generator = nn.Linear(1, 2, bias=False).to(DEVICE, dtype)
    hr = torch.randn(8, 2).to(DEVICE, dtype)
    return degenerator, generator, hr.mean(1, keepdim=True), hr


def train(update_between: bool) -> list[float]:
    degenerator, generator, lr, hr = setup()
    first, second = (torch.optim.SGD(network.parameters(), RATE) for network in (degenerator, generator))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=16.0, growth_interval=1)
    for _ in range(STEPS):
        first.zero_grad()
        second.zero_grad()
        down = degenerator(hr)
        scaler.scale(mse_loss(down, lr)).backward()
        scaler.scale(mse_loss(generator(down.detach()), hr)).backward()
        scaler.step(first)
        if update_between:
            scaler.update()
        scaler.step(second)
        scaler.update()
    assert generator.weight.grad is not None
    return generator.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(update_between=True)


def fixed() -> list[float]:
    return train(update_between=False)


@torch.no_grad()
def true() -> list[float]:
    """By hand, in float64."""
    degenerator, generator, lr, hr = setup(torch.float64)
    for _ in range(STEPS):
        down = degenerator(hr)
        generator_grad = 2 * (generator(down) - hr).T @ down / hr.numel()
        degenerator.weight.sub_(RATE * 2 * (down - lr).T @ hr / lr.numel())
        generator.weight.sub_(RATE * generator_grad)
    return generator_grad.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
