"""The mechanism of https://github.com/LixiangHan/GANs-for-1D-Signal/issues/7, rebuilt.
Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 12), nn.Tanh())
critic = nn.Sequential(nn.Linear(12, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1, bias=False))
opt_g = torch.optim.Adam(gen.parameters(), lr=2e-3, betas=(0.5, 0.9))
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))

for step in range(24):
    real = torch.sin(0.5 * torch.arange(12) + torch.rand(8, 1))
    with torch.no_grad():
        fake = gen(torch.randn(8, 4))
    share = torch.rand(8, 1)
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)  # fault: unused-loss
    penalty = 10 * (slope.norm(dim=1) - 1).square().mean()  # fault: unused-loss
    d_loss = critic(fake).mean() - critic(real).mean()  # fault: unused-loss
    if FIXED:
        d_loss = d_loss + penalty
    opt_d.zero_grad()
    d_loss.backward()  # fault: unused-loss
    opt_d.step()  # fault: unused-loss

    if step % 3 == 0:
        opt_g.zero_grad()
        g_loss = -critic(gen(torch.randn(8, 4))).mean()
        g_loss.backward()
        opt_g.step()

weights = nn.ModuleList([gen, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
