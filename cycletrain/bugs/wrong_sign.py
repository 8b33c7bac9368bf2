"""A similarity is used as a loss, so it is minimised.

In the report it is SSIM, which is 1 for a perfect image. Beside a pixel loss the total still falls, while the
term drives the output away from its target. Here it is the structure term of SSIM, without the means.

Kind: wrong-sign
Fix: Minimise 1 - similarity.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/jorge-pessoa/pytorch-msssim/issues/5
"""

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(negate: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        output = network(source)
        similarity = 2 * (output * target).sum() / (output.square().sum() + target.square().sum())
        (1 - similarity if negate else similarity).backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(negate=False)


def fixed() -> list[float]:
    return train(negate=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for _ in range(STEPS):
        output = network(source)
        product, power = (output * target).sum(), output.square().sum() + target.square().sum()
        network.weight.add_(RATE * ((2 * target / power - 4 * product * output / power**2) * source).sum(0))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
