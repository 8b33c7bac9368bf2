"""The mechanism of https://github.com/zhaoyuzhi/deepfillv2/issues/6, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

painter = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.ELU(), nn.Conv2d(6, 1, 3, padding=1))
critic = nn.Sequential(nn.Conv2d(2, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3, bias=False))
opt_g = torch.optim.Adam(painter.parameters(), lr=3e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=3e-3)  # fault: discarded-grad

for _ in range(28):
    image = F.interpolate(torch.rand(4, 1, 3, 3), size=8, mode="bilinear")
    hole = (torch.rand_like(image) < 0.3).float()
    kept = image * (1 - hole)
    filled = kept + hole * painter(torch.cat([kept, hole], 1))

    opt_d.zero_grad()  # fault: discarded-grad
    on_fake = critic(torch.cat([filled.detach(), hole], 1))
    on_real = critic(torch.cat([image, hole], 1))
    d_loss = on_fake.mean() - on_real.mean()
    d_loss.backward()  # fault: discarded-grad
    if FIXED:
        opt_d.step()

    opt_g.zero_grad()
    g_loss = 10 * F.l1_loss(filled, image) - critic(torch.cat([filled, hole], 1)).mean()
    g_loss.backward()
    opt_g.step()

weights = nn.ModuleList([painter, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
