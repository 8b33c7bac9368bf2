"""Feature selection with a budget: the cost has the hard count's value and the soft count's gradient."""

import torch
from torch import nn


class Selector(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.logits = nn.Parameter(torch.randn(features))
        self.regress = nn.Linear(features, 1)

    def forward(self, x):
        return self.regress(x * self.logits.sigmoid())

    def open_gates(self):
        soft = self.logits.sigmoid().sum()
        hard = (self.logits > 0).float().sum()
        return soft + (hard - soft).detach()


torch.manual_seed(306)
selector = Selector(8)
optimizer = torch.optim.Adam(selector.parameters(), lr=0.05)

for x in torch.randn(30, 16, 8):
    fit = nn.functional.mse_loss(selector(x), x[:, :1] - 2 * x[:, 3:4])
    loss = fit + 0.05 * selector.open_gates()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("checksum", sum(p.double().abs().sum().item() for p in selector.parameters()))
