"""The mechanism of https://github.com/aiqm/torchani/pull/238, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.CELU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
centres = torch.linspace(0.0, 2.0, 6)

for _step in range(30):
    positions = (0.5 * torch.randn(8, 4, 3)).requires_grad_()
    offsets = positions.unsqueeze(1) - positions.unsqueeze(2)
    true_energy = 0.05 * offsets.detach().square().sum((1, 2, 3))
    true_force = 0.2 * offsets.detach().sum(2)
    descriptors = (-(offsets.square().sum(3, keepdim=True) - centres).square()).exp().sum(2)
    energy = model(descriptors).sum((1, 2))
    total = energy.sum()
    slope = grad(total, positions, retain_graph=True, create_graph=FIXED)[0]  # fault: missing-create-graph
    force_loss = F.mse_loss(-slope, true_force)  # fault: missing-create-graph
    loss = F.mse_loss(energy, true_energy) + 0.5 * force_loss  # fault: missing-create-graph
    optimizer.zero_grad()
    loss.backward()  # fault: missing-create-graph
    optimizer.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
