"""The mechanism of https://github.com/harubaru/waifu-diffusion/issues/64, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

unet = nn.Sequential(nn.Linear(7, 24), nn.SiLU(), nn.Linear(24, 6))
opt = torch.optim.AdamW(unet.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu")
latents = torch.randn(16, 6)

for _ in range(30):
    t, noise = torch.rand(16, 1), torch.randn(16, 6)
    noisy = (1 - t).sqrt() * latents + t.sqrt() * noise
    with torch.autocast("cpu", dtype=torch.float16):
        guess = unet(torch.cat([noisy, t], 1))
    loss = F.mse_loss(guess.float(), noise)
    scaler.scale(loss).backward()  # fault: scaled-grads-used-raw
    if FIXED:
        scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(unet.parameters(), 1.0)  # fault: scaled-grads-used-raw
    scaler.step(opt)  # fault: scaled-grads-used-raw
    scaler.update()
    opt.zero_grad()

weights = unet.parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
