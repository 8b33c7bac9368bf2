"""The mechanism of https://github.com/Zeleni9/pytorch-wgan/issues/40, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Unflatten(1, (1, 4, 4)))
critic = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 4, bias=False))
opt_g = torch.optim.Adam(gen.parameters(), lr=2e-3, betas=(0.5, 0.9))
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))

for step in range(24):
    real = torch.tanh(torch.eye(4) + 0.3 * torch.randn(8, 1, 4, 4))
    with torch.no_grad():
        fake = gen(torch.randn(8, 4))
    share = torch.rand(8, 1, 1, 1)
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    if FIXED:
        slope = slope.flatten(1)
    penalty = 10 * (slope.norm(2, dim=1) - 1).square().mean()  # fault: other-penalty-wrong-axis
    opt_d.zero_grad()
    (critic(fake).mean() - critic(real).mean()).backward()
    penalty.backward()  # fault: other-penalty-wrong-axis
    opt_d.step()  # fault: other-penalty-wrong-axis

    if step % 3 == 0:
        opt_g.zero_grad()
        g_loss = -critic(gen(torch.randn(8, 4))).mean()
        g_loss.backward()
        opt_g.step()

weights = nn.ModuleList([gen, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
