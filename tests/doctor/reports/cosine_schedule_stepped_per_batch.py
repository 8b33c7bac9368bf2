"""The mechanism of https://github.com/ivadomed/ivadomed/pull/55, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
EPOCHS = 4
model = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1), nn.Sigmoid())
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)  # fault: other-scheduler-per-batch
slices = torch.randn(9, 3, 1, 8, 8)

for _epoch in range(EPOCHS):
    model.train()
    for batch in slices:
        mask, probs = (batch > 0.5).float(), model(batch)
        loss = 1 - (2 * (probs * mask).sum() + 1) / (probs.sum() + mask.sum() + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # fault: other-scheduler-per-batch
        if not FIXED:
            scheduler.step()  # fault: other-scheduler-per-batch
    if FIXED:
        scheduler.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
