"""The mechanism of https://github.com/bhuvanakundumani/SimCSE_unsupervised/issues/1,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.EmbeddingBag(40, 12), nn.Dropout(0.3), nn.Linear(12, 12), nn.Tanh())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=24)
ACCUMULATE = 3

for index in range(24 * ACCUMULATE):
    tokens = torch.randint(40, (12, 5))
    if not FIXED:
        optimizer.zero_grad()  # fault: discarded-grad
    first, second = F.normalize(model(tokens.repeat(2, 1)), dim=1).chunk(2)
    loss = F.cross_entropy(first @ second.T / 0.1, torch.arange(12)) / ACCUMULATE
    loss.backward()  # fault: discarded-grad
    if (index + 1) % ACCUMULATE == 0:
        optimizer.step()  # fault: discarded-grad
        scheduler.step()
        model.zero_grad()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
