"""The mechanism of https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417, rebuilt.
Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

unet = nn.Sequential(nn.Linear(7, 24), nn.SiLU(), nn.Linear(24, 6))
ema = copy.deepcopy(unet).requires_grad_(False).eval()
ema.to(torch.float32 if FIXED else torch.bfloat16)  # fault: other-ema-rounded-away
opt = torch.optim.AdamW(unet.parameters(), lr=2e-3)
latents = torch.randn(16, 6)

for _ in range(32):
    t, noise = torch.rand(16, 1), torch.randn(16, 6)
    noisy = (1 - t).sqrt() * latents + t.sqrt() * noise
    with torch.autocast("cpu", dtype=torch.bfloat16):
        guess = unet(torch.cat([noisy, t], 1))
    F.mse_loss(guess.float(), noise).backward()
    opt.step()
    opt.zero_grad()
    with torch.no_grad():
        for shadow, live in zip(ema.parameters(), unet.parameters(), strict=True):
            shadow.sub_(0.001 * (shadow - live.to(shadow.dtype)))  # fault: other-ema-rounded-away

weights = nn.ModuleList([unet, ema]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
