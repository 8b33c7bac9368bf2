"""The mechanism of https://github.com/milesial/Pytorch-UNet/issues/468, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1))
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
scaler = torch.amp.GradScaler("cpu")

for _step in range(28):
    images = torch.randn(2, 3, 8, 8)
    masks = (images.sum(1) > 0).float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = model(images).squeeze(1).float()
        probs = logits.sigmoid()
        dice = 2 * (probs * masks).sum() / (probs.sum() + masks.sum())
        loss = F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice
    optimizer.zero_grad(set_to_none=True)
    scaler.scale(loss).backward()  # fault: scaled-grads-used-raw
    if FIXED:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # fault: scaled-grads-used-raw
    scaler.step(optimizer)  # fault: scaled-grads-used-raw
    scaler.update()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
