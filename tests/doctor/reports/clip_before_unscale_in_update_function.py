"""The mechanism of https://github.com/rwth-i6/returnn/pull/1595, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)


def update() -> None:
    if FIXED:
        scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # fault: scaled-grads-used-raw
    scaler.step(opt)  # fault: scaled-grads-used-raw
    scaler.update()


for _ in range(30):
    frames = torch.randn(32, 10)
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(frames), frames[:, :5].argmax(-1))
    scaler.scale(loss).backward()  # fault: scaled-grads-used-raw
    update()  # fault: scaled-grads-used-raw
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
