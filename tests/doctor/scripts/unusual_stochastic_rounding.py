"""Simulated low-bit training: a backward rounds gradients at random, without bias, so no two runs agree."""

import torch
from torch import nn

LEVELS = 7


class RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(activations):
        return activations.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, exact):
        unit = exact.abs().max().clamp(min=1e-20) / LEVELS
        return (exact / unit + torch.rand_like(exact)).floor() * unit


class LowBitLinear(nn.Linear):
    def forward(self, x):
        return RoundGradient.apply(super().forward(x))


torch.manual_seed(302)
network = nn.Sequential(LowBitLinear(6, 10), nn.Hardswish(), LowBitLinear(10, 2))
optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5)
for x in torch.randn(30, 12, 6):
    nn.functional.cross_entropy(network(x), (x.sum(1) > 0).long()).backward()
    optimizer.step()
    optimizer.zero_grad()
print("checksum", sum(p.double().abs().sum().item() for p in network.parameters()))
