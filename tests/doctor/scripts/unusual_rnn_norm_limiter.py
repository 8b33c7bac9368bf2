"""A plain RNN on the adding task; a Function caps the gradient's norm at every time step, on purpose."""

import torch
from torch import nn


class CapNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state, cap):
        ctx.cap = cap
        return state.view_as(state)

    @staticmethod
    def backward(ctx, incoming):
        return incoming * (ctx.cap / (incoming.norm() + 1e-12)).clamp(max=1.0), None


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.total = nn.RNNCell(1, 8), nn.Linear(8, 1)

    def forward(self, sequence):
        state = None
        for number in sequence:
            state = CapNorm.apply(self.cell(number, state), 0.05)
        return self.total(state)


torch.manual_seed(301)
adder = Adder()
optimizer = torch.optim.Adam(adder.parameters(), lr=0.01)
for sequence in torch.rand(30, 4, 6, 1):
    optimizer.zero_grad()
    nn.functional.mse_loss(adder(sequence), sequence.sum(0)).backward()
    optimizer.step()
print("checksum", sum(p.double().abs().sum().item() for p in adder.parameters()))
