"""One loss term is NaN on one batch, and the step writes it into the weights.

MS-SSIM raises each scale's similarity to a fractional power. For anti-correlated images the similarity is
negative, and its power is NaN. Without a loss scaler nothing checks the gradients, so one such batch ruins
every weight for good.

Kind: non-finite-loss-term
Fix: Clamp the similarity to a small positive number before the power, and skip a step that is not finite.
Numbers: The weights after the last step.
Report: https://github.com/VainF/pytorch-msssim/issues/7
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1
POWER, FLOOR, INVERTED_BATCH = 0.3, 1e-4, 2


def setup() -> tuple[nn.Conv1d, list[tuple[Tensor, Tensor]]]:
    torch.manual_seed(0)
    network = nn.Conv1d(1, 1, 3, padding=1, bias=False).to(DEVICE, torch.float64)
    nn.init.constant_(network.weight, 0.3)
    rows = torch.rand(STEPS, 2, 1, 32).to(DEVICE, torch.float64)
    return network, [(row, 1 - row if step == INVERTED_BATCH else row) for step, row in enumerate(rows)]


def similarity(a: Tensor, b: Tensor) -> Tensor:
    """The contrast and structure factor of SSIM, between -1 and 1."""
    covariance = ((a - a.mean()) * (b - b.mean())).mean()
    return (2 * covariance + 9e-4) / (a.var(correction=0) + b.var(correction=0) + 9e-4)


def train(clamp: bool) -> list[float]:
    network, batches = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for source, target in batches:
        optimizer.zero_grad()
        output = network(source)
        score = similarity(output, target)
        if clamp:
            score = score.clamp(min=FLOOR)
        (mse_loss(output, target) + 1 - score**POWER).backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(clamp=False)


def fixed() -> list[float]:
    return train(clamp=True)


def true() -> list[float]:
    """By plain autograd, with the term left out wherever it has no real value."""
    network, batches = setup()
    for source, target in batches:
        output = network(source)
        loss, score = mse_loss(output, target), similarity(output, target)
        (gradient,) = torch.autograd.grad(loss - score**POWER if score > 0 else loss, network.weight)
        with torch.no_grad():
            network.weight.sub_(RATE * gradient)
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
