"""Of two networks that share a graph, one steps while the other overflows.

A GradScaler decides for each optimiser alone whether to skip. When only one network's gradient overflows,
the other still takes its half of an update that was worked out for both. PyTorch documents this, and expects
it to be rare enough to do no harm. Here a spike in one batch's loss overflows the scaled float32 gradient,
as far smaller ones do in float16.

Kind: partial-step
Fix: Unscale every optimiser, check all the gradients, then step all or none.
Numbers: The degenerator's weights (2), then the generator's (2), after the last step.
Report: https://pytorch.org/docs/stable/notes/amp_examples.html#working-with-multiple-models-losses-and-optimizers
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATE, SCALE = 0.1, 65536.0
SPIKES = [1.0, 1.0, 1e36, 1.0, 1.0]  # What multiplies the generator's loss at each step.


def setup(dtype: torch.dtype = torch.float32) -> tuple[nn.Linear, nn.Linear, Tensor, Tensor]:
    torch.manual_seed(0)
    degenerator = nn.Linear(2, 1, bias=False).to(DEVICE, dtype)
    generator = nn.Linear(1, 2, bias=False).to(DEVICE, dtype)
    hr = torch.randn(8, 2).to(DEVICE, dtype)
    return degenerator, generator, hr.mean(1, keepdim=True), hr


def train(all_or_none: bool) -> list[float]:
    degenerator, generator, lr, hr = setup()
    weights = [degenerator.weight, generator.weight]
    optimizers = [torch.optim.SGD([weight], RATE) for weight in weights]
    scaler = torch.amp.GradScaler(DEVICE, init_scale=SCALE)
    for spike in SPIKES:
        down = degenerator(hr)
        cycle = mse_loss(generator(down), hr)
        scaler.scale(mse_loss(down, lr) + cycle).backward(inputs=[degenerator.weight], retain_graph=True)
        scaler.scale(spike * cycle).backward(inputs=[generator.weight])
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        finite = all(weight.grad.isfinite().all() for weight in weights if weight.grad is not None)
        for optimizer in optimizers:
            if finite or not all_or_none:
                scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    return degenerator.weight.flatten().tolist() + generator.weight.flatten().tolist()


def broken() -> list[float]:
    return train(all_or_none=False)


def fixed() -> list[float]:
    return train(all_or_none=True)


@torch.no_grad()
def true() -> list[float]:
    """By hand, in float64, without the batch whose scaled loss is beyond float32."""
    degenerator, generator, lr, hr = setup(torch.float64)
    for spike in SPIKES:
        if spike * SCALE < torch.finfo(torch.float32).max:
            down = degenerator(hr)
            error = 2 * (generator(down) - hr) / hr.numel()
            degenerator.weight.sub_(RATE * (2 * (down - lr) / lr.numel() + error @ generator.weight).T @ hr)
            generator.weight.sub_(RATE * spike * error.T @ down)
    return degenerator.weight.flatten().tolist() + generator.weight.flatten().tolist()


if __name__ == "__main__":
    for version in (true, broken, fixed):
        print(f"{version.__name__}:", version())
