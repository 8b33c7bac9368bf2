"""The mechanism of https://github.com/gaozhihan/PreDiff/issues/32, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(12, 16), nn.SiLU(), nn.Linear(16, 6))
decoder = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 12))
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=5e-3)
basis = torch.randn(3, 12) / 2
ACCUMULATE = 3

for batch in range(1, 73):
    frames = torch.randn(8, 3) @ basis
    mean, logvar = encoder(frames).chunk(2, dim=1)
    recon = decoder(mean + (logvar / 2).exp() * torch.randn_like(mean))
    kl = 0.5 * (mean.square() + logvar.exp() - 1 - logvar).sum(1).mean()
    loss = (F.l1_loss(recon, frames) + 1e-2 * kl) / ACCUMULATE
    if not FIXED:
        opt.zero_grad()  # fault: discarded-grad
    loss.backward()  # fault: discarded-grad
    if batch % ACCUMULATE == 0:
        opt.step()  # fault: discarded-grad
        if FIXED:
            opt.zero_grad()

weights = nn.ModuleList([encoder, decoder]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
