"""The mechanism of https://github.com/FoundationVision/OmniTokenizer/issues/15, rebuilt.
Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

tokenizer = nn.Sequential(nn.Linear(12, 4), nn.GELU(), nn.Linear(4, 12))
critic = nn.Sequential(nn.Linear(12, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(tokenizer.parameters(), lr=3e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=3e-3)
basis = torch.randn(3, 12) / 2
ACCUMULATE = 2

for batch in range(1, 49):
    clip = torch.randn(8, 3) @ basis
    if FIXED:
        critic.requires_grad_(False)
    recon = tokenizer(clip)
    g_loss = F.l1_loss(recon, clip) + 0.5 * F.softplus(-critic(recon)).mean()  # fault: cross-loss-leak
    (g_loss / ACCUMULATE).backward()  # fault: cross-loss-leak
    if batch % ACCUMULATE == 0:
        opt_g.step()
        opt_g.zero_grad()

    if FIXED:
        critic.requires_grad_(True)
    with torch.no_grad():
        recon = tokenizer(clip)
    d_loss = F.softplus(-critic(clip)).mean() + F.softplus(critic(recon)).mean()
    (d_loss / ACCUMULATE).backward()  # fault: cross-loss-leak
    if batch % ACCUMULATE == 0:
        opt_d.step()  # fault: cross-loss-leak
        opt_d.zero_grad()

weights = nn.ModuleList([tokenizer, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
