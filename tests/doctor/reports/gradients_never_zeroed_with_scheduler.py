"""The mechanism of https://github.com/Project-MONAI/research-contributions/issues/392,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.GELU(), nn.Conv3d(4, 3, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=1e-5)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
volumes = torch.randn(8, 2, 2, 4, 4, 4)
masks = torch.stack([volumes[:, :, 0] > 0, volumes[:, :, 1] > 0, volumes.sum(2) > 1], 2).float()

for _epoch in range(4):
    model.train()
    for volume, mask in zip(volumes, masks, strict=True):
        if FIXED:
            optimizer.zero_grad()
        probs = model(volume).sigmoid()
        overlap, size = (probs * mask).sum((2, 3, 4)), (probs + mask).sum((2, 3, 4))
        loss = (1 - (2 * overlap + 1e-5) / (size + 1e-5)).mean()
        loss.backward()  # fault: stale-grad
        optimizer.step()  # fault: stale-grad
    scheduler.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
