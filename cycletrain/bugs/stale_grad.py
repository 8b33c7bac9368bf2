"""A critic takes several steps on gradients that are cleared only once.

The critic steps twice for each step of the generator, but zero_grad stands outside its inner loop. A step
does not clear .grad, and a backward adds to it. So the second step applies the first one's gradient again.

Kind: stale-grad
Fix: Clear an optimiser's gradients once for every step that it takes.
Numbers: The critic's gradient at its last step.
Report: https://github.com/ajbrock/BigGAN-PyTorch/issues/25
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, CRITIC_STEPS, RATE = 5, 2, 0.1


def setup() -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    generator, critic = (nn.Linear(2, width, bias=False).to(DEVICE, torch.float64) for width in (2, 1))
    noise, real = torch.randn(2, 8, 2).to(DEVICE, torch.float64)
    return generator, critic, noise, real + 1


def train(clear_every_step: bool) -> list[float]:
    generator, critic, noise, real = setup()
    generator_optimizer = torch.optim.SGD(generator.parameters(), RATE)
    critic_optimizer = torch.optim.SGD(critic.parameters(), RATE)
    for _ in range(STEPS):
        for critic_step in range(CRITIC_STEPS):
            if clear_every_step or critic_step == 0:
                critic_optimizer.zero_grad()
            fake = generator(noise).detach()
            (softplus(critic(fake)).mean() + softplus(-critic(real)).mean()).backward()
            critic_optimizer.step()
        generator_optimizer.zero_grad()
        softplus(-critic(generator(noise))).mean().backward(inputs=[generator.weight])
        generator_optimizer.step()
    assert critic.weight.grad is not None
    return critic.weight.grad.flatten().tolist()


def broken() -> list[float]:
    return train(clear_every_step=False)


def fixed() -> list[float]:
    return train(clear_every_step=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand. The slope of softplus is the sigmoid."""
    generator, critic, noise, real = setup()
    for _ in range(STEPS):
        fake = generator(noise)
        for _ in range(CRITIC_STEPS):
            critic_grad = (critic(fake).sigmoid() * fake - (-critic(real)).sigmoid() * real).mean(0)
            critic.weight.sub_(RATE * critic_grad)
        generator.weight.add_(RATE * critic.weight.T * ((-critic(fake)).sigmoid() * noise).mean(0))
    return critic_grad.tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
