"""The mechanism of https://github.com/ray-project/ray/pull/40940, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 12))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
STEPS = 32
running = torch.tensor(0.0)
model.train()
for _ in range(STEPS):
    tokens = (torch.randint(12, (8, 1)) + torch.arange(6)) % 12
    loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    running += loss.item() if FIXED else loss  # fault: graph-retention
    loss.backward()  # fault: graph-retention
    opt.step()
    opt.zero_grad()
print("mean loss", running / STEPS)
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
