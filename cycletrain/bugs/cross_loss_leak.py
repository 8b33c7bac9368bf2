"""The generator's loss leaks into the critic's step.

The generator's loss goes back through the critic, and leaves gradients on the critic's weights. Each
optimiser clears only its own gradients, and only after its step. So the critic steps on the sum of its own
gradient and its opponent's.

Kind: cross-loss-leak
Fix: Name the parameters that a loss trains, with backward(inputs=...), or clear just before each backward.
Numbers: The critic's gradient at the last step.
Report: https://github.com/Lightning-AI/pytorch-lightning/issues/591
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.1


def setup() -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    generator, critic = (nn.Linear(2, width, bias=False).to(DEVICE, torch.float64) for width in (2, 1))
    noise, real = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return generator, critic, noise, real + 1


def train(name_inputs: bool) -> list[float]:
    generator, critic, noise, real = setup()
    generator_optimizer = torch.optim.SGD(generator.parameters(), RATE)
    critic_optimizer = torch.optim.SGD(critic.parameters(), RATE)
    for _ in range(STEPS):
        generator_loss = softplus(-critic(generator(noise))).mean()
        generator_loss.backward(inputs=[generator.weight] if name_inputs else None)
        generator_optimizer.step()
        generator_optimizer.zero_grad()

        fake = generator(noise).detach()
        (softplus(critic(fake)).mean() + softplus(-critic(real)).mean()).backward()
        critic_optimizer.step()
        gradient = critic.weight.grad
        critic_optimizer.zero_grad()
    assert gradient is not None
    return gradient.flatten().tolist()


def broken() -> list[float]:
    return train(name_inputs=False)


def fixed() -> list[float]:
    return train(name_inputs=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand. The slope of softplus is the sigmoid."""
    generator, critic, noise, real = setup()
    for _ in range(STEPS):
        score = critic(generator(noise))
        generator.weight.add_(RATE * critic.weight.T * ((-score).sigmoid() * noise).mean(0))
        fake = generator(noise)
        critic_grad = (critic(fake).sigmoid() * fake - (-critic(real)).sigmoid() * real).mean(0)
        critic.weight.sub_(RATE * critic_grad)
    return critic_grad.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
