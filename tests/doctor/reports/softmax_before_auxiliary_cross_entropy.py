"""The mechanism of https://github.com/wiseodd/generative-models/issues/20, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 8))
trunk = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
source = nn.Linear(16, 1)
squash = nn.Identity() if FIXED else nn.Softmax(dim=1)  # fault: double-activation
aux = nn.Sequential(nn.Linear(16, 3), squash)  # fault: double-activation
opt_g = torch.optim.Adam(gen.parameters(), lr=3e-3)
opt_d = torch.optim.Adam([*trunk.parameters(), *source.parameters(), *aux.parameters()], lr=3e-3)
centres = torch.randn(3, 8)

for _ in range(28):
    label = torch.randint(3, (16,))
    real = centres[label] + 0.2 * torch.randn(16, 8)
    fake = gen(torch.cat([torch.randn(16, 4), F.one_hot(label, 3).float()], 1))

    h_real, h_fake = trunk(real), trunk(fake.detach())
    class_loss = F.cross_entropy(aux(h_real), label)  # fault: double-activation
    class_loss = class_loss + F.cross_entropy(aux(h_fake), label)  # fault: double-activation
    d_loss = F.softplus(-source(h_real)).mean() + F.softplus(source(h_fake)).mean() + class_loss
    opt_d.zero_grad()
    d_loss.backward()  # fault: double-activation
    opt_d.step()

    h_fake = trunk(fake)
    class_loss = F.cross_entropy(aux(h_fake), label)  # fault: double-activation
    g_loss = F.softplus(-source(h_fake)).mean() + class_loss
    opt_g.zero_grad()
    g_loss.backward()  # fault: double-activation
    opt_g.step()

weights = nn.ModuleList([gen, trunk, source, aux]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
