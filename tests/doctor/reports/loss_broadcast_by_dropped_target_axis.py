"""The mechanism of https://github.com/jsboige/CoursIA/pull/926, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
series = torch.sin(0.4 * torch.arange(140.0)) + 0.05 * torch.randn(140)
windows = series.unfold(0, 13, 1)
model = nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
criterion = nn.MSELoss()

for _epoch in range(4):
    model.train()
    for batch in windows[torch.randperm(len(windows))].split(16):
        history, future = batch[:, :-1], batch[:, -1]  # fault: broadcast-loss
        optimizer.zero_grad()
        forecast = model(history)
        if FIXED:
            future = future.unsqueeze(1)
        loss = criterion(forecast, future)  # fault: broadcast-loss
        loss.backward()  # fault: broadcast-loss
        optimizer.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
