"""Sharpness-aware minimisation: a wrapper climbs, takes a second gradient, climbs back and steps SGD."""

import functools

import torch
from torch import nn


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, params, radius, **sgd):
        super().__init__(params, {})
        self.radius = radius
        self.inner = torch.optim.SGD(self.param_groups, **sgd)

    @torch.no_grad()
    def step(self, closure):
        params = [p for group in self.param_groups for p in group["params"]]
        length = torch.stack([p.grad.norm() for p in params]).norm() + 1e-12
        origins = [p.clone() for p in params]
        for p in params:
            p.add_(p.grad * (self.radius / length))
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p, origin in zip(params, origins, strict=True):
            p.copy_(origin)
        self.inner.step()


def forward_backward(model, x, y):
    loss = nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
    loss.backward()
    return loss


torch.manual_seed(204)
model = nn.Sequential(nn.Linear(6, 12), nn.GroupNorm(2, 12), nn.ReLU(), nn.Linear(12, 3))
sam = SharpnessAware(model.parameters(), radius=0.05, lr=0.05, momentum=0.9)

for x in torch.randn(30, 12, 6):
    evaluate = functools.partial(forward_backward, model, x, x[:, :3].argmax(1))
    evaluate()
    sam.step(evaluate)
    sam.zero_grad()

print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
