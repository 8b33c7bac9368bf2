"""Two heads and a trunk with an optimiser each; the trunk also takes a consistency loss on spare data."""

import torch
import torch.nn.functional as F
from torch import nn


class SemiSupervised:
    def __init__(self):
        self.trunk = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.age, self.species = nn.Linear(8, 1), nn.Linear(8, 3)
        self.parts = nn.ModuleList([self.trunk, self.age, self.species])
        rates = zip(self.parts, (2e-3, 1e-2, 1e-2), strict=True)
        self.optimizers = [torch.optim.Adam(part.parameters(), rate) for part, rate in rates]

    def supervised(self, x):
        h = self.trunk(x)
        return F.l1_loss(self.age(h), x[:, 5:]) + F.cross_entropy(self.species(h), x[:, :3].argmax(1))

    def consistency(self, x):
        return F.mse_loss(self.trunk(x + 0.3 * torch.randn_like(x)), self.trunk(x).detach())

    def step(self, labelled, unlabelled):
        self.parts.zero_grad()
        self.consistency(unlabelled).backward()
        self.supervised(labelled).backward()
        for optimizer in reversed(self.optimizers):
            optimizer.step()


torch.manual_seed(303)
learner = SemiSupervised()
for _ in range(30):
    learner.step(torch.randn(6, 6), torch.randn(18, 6))
print("checksum", sum(p.double().abs().sum().item() for p in learner.parts.parameters()))
