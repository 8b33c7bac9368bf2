"""The mechanism of https://github.com/Project-MONAI/GenerativeModels/issues/102, rebuilt.
Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

coder = nn.Sequential(nn.Conv2d(1, 4, 2, stride=2), nn.ReLU(), nn.ConvTranspose2d(4, 1, 2, stride=2))
critic = nn.Sequential(nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))
opt_g = torch.optim.Adam(coder.parameters(), lr=3e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=3e-3)  # fault: stale-grad

for _ in range(30):
    scans = F.interpolate(torch.rand(4, 1, 3, 3), size=8, mode="bilinear")
    opt_g.zero_grad(set_to_none=True)
    recon = coder(scans)
    g_loss = F.l1_loss(recon, scans) + 0.01 * (critic(recon) - 1).square().mean()
    g_loss.backward()  # fault: stale-grad
    opt_g.step()

    if FIXED:
        opt_d.zero_grad(set_to_none=True)
    d_loss = 0.5 * (critic(recon.detach()).square().mean() + (critic(scans) - 1).square().mean())
    d_loss.backward()  # fault: stale-grad
    opt_d.step()  # fault: stale-grad

weights = nn.ModuleList([coder, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
