"""The mechanism of https://github.com/Ugenteraan/Deep_Hierarchical_Classification/issues/6,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
trunk, coarse_head, fine_head = nn.Linear(8, 16), nn.Linear(16, 3), nn.Linear(16, 6)
model = nn.ModuleList([trunk, coarse_head, fine_head])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
parent = torch.tensor([0, 0, 1, 1, 2, 2])

for _step in range(30):
    inputs = torch.randn(24, 8)
    labels = inputs[:, :6].argmax(1)
    features = trunk(inputs).relu()
    coarse, fine = coarse_head(features), fine_head(features)
    level_loss = F.cross_entropy(coarse, parent[labels]) + F.cross_entropy(fine, labels)
    if FIXED:
        conflict = 1 - (coarse.softmax(1)[:, parent] * fine.softmax(1)).sum(1)
    else:
        conflict = (coarse.argmax(1) != parent[fine.argmax(1)]).float()  # fault: dead-loss-term
    hierarchy_loss = (3.0**conflict - 1).mean()  # fault: dead-loss-term
    loss = level_loss + 0.8 * hierarchy_loss  # fault: dead-loss-term
    optimizer.zero_grad()
    loss.backward()  # fault: dead-loss-term
    optimizer.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
