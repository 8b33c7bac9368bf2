"""A perceptual loss is made from detached features, so it trains nothing.

The code that records a frozen network's features detaches them. That is right for the target's features, and
wrong for the output's. The term is added to the loss and logged, and it even falls as the pixel term does,
but no gradient comes from it.

Kind: dead-loss-term
Fix: Freeze the feature network with requires_grad_(False), and do not detach the output's features.
Numbers: The generator's gradient at the last step.
Report: https://github.com/myscience/open-genie/issues/6
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    generator, perceive = (nn.Linear(2, 2, bias=False).to(DEVICE, torch.float64) for _ in range(2))
    source, target = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return generator, perceive.requires_grad_(False), source, target


def train(detach: bool) -> list[float]:
    generator, perceive, source, target = setup()
    optimizer = torch.optim.SGD(generator.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        output = generator(source)
        features = perceive(output).detach() if detach else perceive(output)
        (mse_loss(output, target) + mse_loss(features, perceive(target))).backward()
        optimizer.step()
    assert generator.weight.grad is not None
    return generator.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(detach=True)


def fixed() -> list[float]:
    return train(detach=False)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    generator, perceive, source, target = setup()
    for _ in range(STEPS):
        error = 2 * (generator(source) - target) / target.numel()
        gradient = (error + perceive(error) @ perceive.weight).T @ source
        generator.weight.sub_(RATE * gradient)
    return gradient.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
