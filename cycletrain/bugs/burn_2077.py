"""A second loss goes back through a graph that the first backward has freed.

A degenerator shrinks an image, and a generator restores it from the degenerator's output. The degenerator's
loss covers both networks, and its backward frees what they saved. The generator's loss then reuses that
output, and the image restored from it, so its backward finds nothing to work with.

Kind: freed-graph
Fix: Pass retain_graph=True to the first backward, and step both optimisers after the second.
Numbers: The degenerator's gradient (4), then the generator's (4), at the last step.
Report: https://github.com/tracel-ai/burn/issues/2077
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, l1_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, RATE = 5, 0.05


def setup() -> tuple[nn.Conv2d, nn.ConvTranspose2d, Tensor, Tensor]:
    torch.manual_seed(0)
    degenerator = nn.Conv2d(1, 1, 2, stride=2, bias=False).to(DEVICE, torch.float64)
    generator = nn.ConvTranspose2d(1, 1, 2, stride=2, bias=False).to(DEVICE, torch.float64)
    hr = torch.rand(2, 1, 4, 4).to(DEVICE, torch.float64)
    return degenerator, generator, avg_pool2d(hr, 2), hr


def network_loss(made: Tensor, wanted: Tensor, cycled: Tensor, original: Tensor) -> Tensor:
    """Reconstruction (Charbonnier, and SSIM with one window), plus cycle, plus identity."""
    charbonnier = ((made - wanted).square() + 1e-6).sqrt().mean()
    a, b = made.mean(), wanted.mean()
    luminance = (2 * a * b + 1e-4) / (a**2 + b**2 + 1e-4)
    variances = made.var(correction=0) + wanted.var(correction=0)
    ssim = luminance * (2 * ((made - a) * (wanted - b)).mean() + 9e-4) / (variances + 9e-4)
    return 0.1 * charbonnier + 0.9 * (1 - ssim) + l1_loss(cycled, original) + 0.5 * l1_loss(made, wanted)


def train(retain_graph: bool) -> list[float]:
    degenerator, generator, lr, hr = setup()
    optimizers = [torch.optim.SGD(network.parameters(), RATE) for network in (degenerator, generator)]
    for _ in range(STEPS):
        for optimizer in optimizers:
            optimizer.zero_grad()
        down = degenerator(hr)
        up = generator(down)
        network_loss(down, lr, up, hr).backward(inputs=[degenerator.weight], retain_graph=retain_graph)
        network_loss(up, hr, degenerator(up), lr).backward(inputs=[generator.weight])
        for optimizer in optimizers:
            optimizer.step()
    assert degenerator.weight.grad is not None and generator.weight.grad is not None
    return torch.cat([degenerator.weight.grad, generator.weight.grad]).flatten().tolist()


def broken() -> list[float]:
    return train(retain_graph=False)


def fixed() -> list[float]:
    return train(retain_graph=True)


@torch.no_grad()
def true() -> list[float]:
    """By central differences."""
    degenerator, generator, lr, hr = setup()
    weights = [degenerator.weight.view(-1), generator.weight.view(-1)]

    def nudged_loss(network: int, index: int, nudge: float) -> Tensor:
        weights[network][index] += nudge
        down = degenerator(hr)
        up = generator(down)
        losses = network_loss(down, lr, up, hr), network_loss(up, hr, degenerator(up), lr)
        weights[network][index] -= nudge
        return losses[network]

    for _ in range(STEPS):
        gradients = [
            torch.stack([nudged_loss(network, i, 1e-6) - nudged_loss(network, i, -1e-6) for i in range(4)])
            / 2e-6
            for network in range(2)
        ]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= RATE * gradient
    return torch.cat(gradients).tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        try:
            print(f"{version.__name__}:", version())
        except RuntimeError as error:
            print(f"{version.__name__}:", repr(error))
