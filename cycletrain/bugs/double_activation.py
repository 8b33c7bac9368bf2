"""A network ends in a softmax, and cross-entropy applies another.

Cross-entropy expects logits. Given probabilities, it sees scores that are at most 1 apart. The loss then
cannot get low, and a sample that is confidently wrong gives almost no gradient.

Kind: double-activation
Fix: Give the loss the values from before the softmax or sigmoid.
Numbers: The network's weights (4) after the last step.
Report: https://github.com/Lightning-Universe/lightning-bolts/issues/654
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    network = nn.Linear(2, 2, bias=False).to(DEVICE, torch.float64)
    source = torch.randn(8, 2).to(DEVICE, torch.float64)
    return network, source, source.argmax(1)


def train(logits: bool) -> list[float]:
    network, source, target = setup()
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scores = network(source)
        cross_entropy(scores if logits else scores.softmax(1), target).backward()
        optimizer.step()
    return network.weight.flatten().tolist()


def broken() -> list[float]:
    return train(logits=False)


def fixed() -> list[float]:
    return train(logits=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand."""
    network, source, target = setup()
    for _ in range(STEPS):
        error = network(source).softmax(1) - one_hot(target, 2)
        network.weight.sub_(RATE * error.T @ source / len(source))
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
