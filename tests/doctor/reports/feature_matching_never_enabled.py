"""The mechanism of https://github.com/coqui-ai/TTS/issues/419, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

vocoder = nn.Sequential(nn.ConvTranspose1d(4, 6, 4, stride=4), nn.LeakyReLU(0.2), nn.Conv1d(6, 1, 1))
trunk = nn.Sequential(nn.Conv1d(1, 6, 5, stride=2), nn.LeakyReLU(0.2))
head = nn.Conv1d(6, 1, 3)
opt_g = torch.optim.Adam(vocoder.parameters(), lr=3e-3)
opt_d = torch.optim.Adam([*trunk.parameters(), *head.parameters()], lr=3e-3)
MATCH = True

for _ in range(28):
    wave = torch.sin(torch.arange(24) * torch.rand(6, 1, 1))
    fake = vocoder(wave.view(6, 6, 4).transpose(1, 2))
    fake_maps = [trunk(fake)]
    with torch.no_grad():
        real_maps = [trunk(wave)]
    g_loss = (head(fake_maps[-1]) - 1).square().mean()
    if MATCH and (bool(fake_maps) if FIXED else not fake_maps):  # fault: other-term-never-enabled
        g_loss = g_loss + 10 * sum(map(F.l1_loss, fake_maps, real_maps))  # fault: other-term-never-enabled
    opt_g.zero_grad()
    g_loss.backward()  # fault: other-term-never-enabled
    opt_g.step()

    d_loss = (head(trunk(wave)) - 1).square().mean() + head(trunk(fake.detach())).square().mean()
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()

weights = nn.ModuleList([vocoder, trunk, head]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
