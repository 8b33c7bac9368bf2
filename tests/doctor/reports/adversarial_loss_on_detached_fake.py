"""The mechanism of https://github.com/nikhilsinghmus/image2reverb/issues/37, rebuilt.
Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 10), nn.Tanh())
critic = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(gen.parameters(), lr=3e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=3e-3)
acoustics = torch.randn(6, 10) / 2

for _ in range(28):
    scene = torch.randn(16, 6)
    spec = torch.tanh(scene @ acoustics)
    fake = gen(torch.cat([scene, torch.randn(16, 2)], 1))

    # The framework lets only the current optimiser's weights take gradients.
    critic.requires_grad_(False)
    score = critic(torch.cat([fake if FIXED else fake.detach(), scene], 1))  # fault: dead-loss-term
    adversarial = F.mse_loss(score, torch.ones_like(score))  # fault: dead-loss-term
    g_loss = adversarial + 10 * F.l1_loss(fake, spec)  # fault: dead-loss-term
    opt_g.zero_grad()
    g_loss.backward()  # fault: dead-loss-term
    opt_g.step()  # fault: dead-loss-term
    critic.requires_grad_(True)

    on_fake = critic(torch.cat([fake.detach(), scene], 1))
    on_real = critic(torch.cat([spec, scene], 1))
    d_loss = on_fake.square().mean() + (on_real - 1).square().mean()
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()

weights = nn.ModuleList([gen, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
