"""The mechanism of https://github.com/wenet-e2e/wekws/pull/73, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Conv1d(6, 12, 3), nn.ReLU(), nn.Conv1d(12, 1, 3))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for _epoch in range(3):
    model.train()
    for _ in range(10):
        spoken = torch.randint(2, (16,)).float()
        features = torch.randn(16, 6, 12)
        features[:, :, 4:8] += spoken.view(-1, 1, 1)
        peak = model(features).amax(dim=(1, 2))
        loss = F.binary_cross_entropy_with_logits(peak, spoken)
        if FIXED:
            opt.zero_grad()
        loss.backward()  # fault: stale-grad
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        if torch.isfinite(norm):
            opt.step()  # fault: stale-grad
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
