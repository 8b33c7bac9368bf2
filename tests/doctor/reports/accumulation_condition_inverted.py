"""The mechanism of https://github.com/eriklindernoren/PyTorch-YOLOv3/issues/325,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(8, 3, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
ACCUMULATE = 3
# Both versions take 24 optimiser steps.
batches = 72 if FIXED else 36

for seen in range(1, batches + 1):
    images = torch.randn(2, 3, 6, 6)
    present, offsets = (images[:, :1] > 0.5).float(), images[:, 1:].sigmoid()
    out = model(images)
    box_loss = (present * (out[:, 1:].sigmoid() - offsets).square()).sum() / present.sum().clamp(min=1)
    loss = box_loss + F.binary_cross_entropy_with_logits(out[:, :1], present)
    (loss / ACCUMULATE).backward()  # fault: other-inverted-accumulation
    due = seen % ACCUMULATE == 0 if FIXED else seen % ACCUMULATE  # fault: other-inverted-accumulation
    if due:  # fault: other-inverted-accumulation
        optimizer.step()  # fault: other-inverted-accumulation
        optimizer.zero_grad()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
