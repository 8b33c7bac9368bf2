"""An energy model fitted to forces; Swish's backward uses a saved sigmoid, which hides its curvature."""

import sys

import torch
from torch import nn

RECOMPUTE = "--fixed" in sys.argv


class Swish(torch.autograd.Function):  # fault: wrong-double-backward
    @staticmethod
    def forward(ctx, x):
        gate = torch.sigmoid(x)
        ctx.save_for_backward(x, gate)  # fault: wrong-double-backward
        return x * gate

    @staticmethod
    def backward(ctx, upstream):  # fault: wrong-double-backward
        x, gate = ctx.saved_tensors  # fault: wrong-double-backward
        if RECOMPUTE:
            gate = torch.sigmoid(x)
        return upstream * gate * (1 + x * (1 - gate))  # fault: wrong-double-backward


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.energy = nn.Linear(3, 8), nn.Linear(8, 1)

    def forward(self, r):
        energy = self.energy(Swish.apply(self.lift(r))).squeeze(1)  # fault: wrong-double-backward
        slope = torch.autograd.grad(energy.sum(), r, create_graph=True)[0]  # fault: wrong-double-backward
        return energy, -slope


torch.manual_seed(109)
potential = Potential()
optimizer = torch.optim.Adam(potential.parameters(), lr=0.01, amsgrad=True)
mse = nn.MSELoss()

for _ in range(30):
    positions = torch.randn(6, 3)
    energy, forces = potential(positions.clone().requires_grad_())
    loss = 0.1 * mse(energy, 0.5 * positions.pow(2).sum(1)) + mse(forces, -positions)
    optimizer.zero_grad()
    loss.backward()  # fault: wrong-double-backward
    optimizer.step()

print("checksum", sum(p.double().abs().sum().item() for p in potential.parameters()))
