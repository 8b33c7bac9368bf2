"""A bf16 denoiser with an EMA copy; autocast wraps a whole epoch, so forwards reuse its first weights."""

import copy
import sys

import torch
from torch import nn

CACHE = "--fixed" not in sys.argv


def noise_loss(model, clean):
    level, noise = torch.rand(len(clean), 1), torch.randn_like(clean)
    noisy = (1 - level).sqrt() * clean + level.sqrt() * noise
    predicted = model(torch.cat([noisy, level], dim=1))  # fault: stale-autocast-cache
    return (predicted.float() - noise).pow(2).mean()


@torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=CACHE)  # fault: stale-autocast-cache
def train_epoch(model, average, optimizer, data):  # fault: stale-autocast-cache
    for clean in data.split(16):
        loss = noise_loss(model, clean)  # fault: stale-autocast-cache
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=False):
            loss.backward()
        optimizer.step()  # fault: stale-autocast-cache
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)


torch.manual_seed(122)
angles = 6.28 * torch.rand(160)
circle = torch.stack([angles.cos(), angles.sin()], dim=1)
denoiser = nn.Sequential(nn.Linear(3, 16), nn.Mish(), nn.Linear(16, 2))
ema = copy.deepcopy(denoiser).requires_grad_(False)
optimizer = torch.optim.AdamW(denoiser.parameters(), lr=0.01)
for _ in range(3):
    train_epoch(denoiser, ema, optimizer, circle)  # fault: stale-autocast-cache
print("checksum", sum(p.double().abs().sum().item() for p in ema.parameters()))
