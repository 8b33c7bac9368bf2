"""A network is left in eval mode by a validation, and trains on in it.

From then on BatchNorm uses its running statistics, which no longer change, and Dropout drops nothing. The
training loss often improves, so nothing looks wrong.

Kind: wrong-mode
Fix: Call train() after each validation.
Numbers: The network's weights (2) after the last step.
Report: https://github.com/ermongroup/ncsn/issues/2
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE, EPSILON = 5, 0.1, 1e-5


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 1, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.sum(1, keepdim=True)


def train(back_to_train: bool) -> list[float]:
    network, source, target = setup()
    model = nn.Sequential(network, nn.BatchNorm1d(1, eps=EPSILON, affine=False).to(source))
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        mse_loss(model(source), target).backward()
        optimizer.step()
        if step == 0:
            with torch.no_grad():
                model.eval()(source)
            model.train(back_to_train)
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(back_to_train=False)


def fixed() -> list[float]:
    return train(back_to_train=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    centred = source - source.mean(0)
    for _ in range(STEPS):
        output = network(centred)
        spread = (output.square().mean() + EPSILON).sqrt()
        slopes = centred / spread - output * (output * centred).mean(0) / spread**3
        network.weight.sub_(RATE * 2 * ((output / spread - target) * slopes).mean(0))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
