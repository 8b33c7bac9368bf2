"""The mechanism of https://github.com/Shubhamai/pytorch-vqgan/issues/3, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

coder = nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 12))
critic = nn.Sequential(nn.Linear(12, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(coder.parameters(), lr=3e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=3e-3)
basis = torch.randn(3, 12) / 2

for _ in range(30):
    real = torch.randn(16, 3) @ basis
    decoded = coder(real)
    fake_score = critic(decoded)
    g_loss = F.l1_loss(decoded, real) - 0.5 * fake_score.mean()
    judged = critic(decoded.detach()) if FIXED else fake_score  # fault: cross-loss-leak
    d_loss = 0.5 * (F.relu(1 - critic(real)).mean() + F.relu(1 + judged).mean())  # fault: cross-loss-leak
    opt_g.zero_grad()
    g_loss.backward(retain_graph=not FIXED)
    opt_d.zero_grad()
    d_loss.backward()  # fault: cross-loss-leak
    opt_g.step()  # fault: cross-loss-leak
    opt_d.step()

weights = nn.ModuleList([coder, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
