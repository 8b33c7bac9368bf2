"""An optimiser steps between two backwards of one graph, and PyTorch raises.

The critic's and the generator's losses share one forward pass, which saved the critic's weights. The critic's
step overwrites them in place before the generator's backward reads them. Autograd sees that their version
has changed, and raises.

Kind: stale-weights
Fix: Finish both backwards before either step, or run the critic's forward again after its step.
Numbers: The generator's gradient at the last step.
Report: https://github.com/pytorch/pytorch/issues/39141
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.5


def setup() -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    generator, critic = (nn.Linear(2, width, bias=False).to(DEVICE, torch.float64) for width in (2, 1))
    noise, real = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return generator, critic, noise, real + 1


def train(step_between: bool) -> list[float]:
    generator, critic, noise, real = setup()
    generator_optimizer = torch.optim.SGD(generator.parameters(), RATE)
    critic_optimizer = torch.optim.SGD(critic.parameters(), RATE)
    for _ in range(STEPS):
        generator_optimizer.zero_grad()
        critic_optimizer.zero_grad()
        score = critic(generator(noise))
        critic_loss = softplus(score).mean() + softplus(-critic(real)).mean()
        critic_loss.backward(inputs=[critic.weight], retain_graph=True)
        if step_between:
            critic_optimizer.step()
        softplus(-score).mean().backward(inputs=[generator.weight])
        if not step_between:
            critic_optimizer.step()
        generator_optimizer.step()
    assert generator.weight.grad is not None
    return generator.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(step_between=True)


def fixed() -> list[float]:
    return train(step_between=False)


@torch.no_grad()
def true() -> list[float]:
    """By hand. The slope of softplus is the sigmoid."""
    generator, critic, noise, real = setup()
    for _ in range(STEPS):
        fake = generator(noise)
        critic_grad = (critic(fake).sigmoid() * fake - (-critic(real)).sigmoid() * real).mean(0)
        generator_grad = -critic.weight.T * ((-critic(fake)).sigmoid() * noise).mean(0)
        critic.weight.sub_(RATE * critic_grad)
        generator.weight.sub_(RATE * generator_grad)
    return generator_grad.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        try:
            print(f"{version.__name__}:", version())
        except RuntimeError as error:
            print(f"{version.__name__}:", repr(error))
