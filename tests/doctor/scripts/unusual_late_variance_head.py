"""Heteroscedastic regression: the mean trains alone at first, and the variance head joins at step 14."""

import torch
import torch.nn.functional as F
from torch import nn

WARM_UP = 14


class MeanAndVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(2, 10), nn.ELU())
        self.mean, self.spread = nn.Linear(10, 1), nn.Linear(10, 1)

    def forward(self, x):
        h = self.hidden(x)
        return self.mean(h), F.softplus(self.spread(h)) + 1e-3


torch.manual_seed(305)
regressor = MeanAndVariance()
optimizer = torch.optim.Adam(regressor.parameters(), lr=0.01)

for step in range(30):
    x = torch.randn(16, 2)
    y = x[:, :1] + 0.3 * x[:, 1:].abs() * torch.randn(16, 1)
    mean, variance = regressor(x)
    loss = F.mse_loss(mean, y) if step < WARM_UP else F.gaussian_nll_loss(mean, y, variance)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("checksum", sum(p.double().abs().sum().item() for p in regressor.parameters()))
