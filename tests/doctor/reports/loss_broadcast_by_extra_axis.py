"""The mechanism of https://github.com/auspicious3000/autovc/issues/66, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3))
decoder = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 8))
postnet = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), *postnet.parameters()], lr=5e-3)
basis = torch.randn(5, 8) / 2

for _ in range(30):
    speaker = torch.randn(4, 1, 2).expand(4, 10, 2)
    mel = torch.cat([torch.randn(4, 10, 3), speaker], 2) @ basis
    content = encoder(mel)
    coarse = decoder(torch.cat([content, speaker], 2))
    refined = coarse + postnet(coarse)
    content_loss = F.l1_loss(content, encoder(refined))
    if not FIXED:
        coarse, refined = coarse.unsqueeze(1), refined.unsqueeze(1)  # fault: broadcast-loss
    loss = F.mse_loss(mel, coarse) + F.mse_loss(mel, refined) + content_loss  # fault: broadcast-loss
    opt.zero_grad()
    loss.backward()  # fault: broadcast-loss
    opt.step()

weights = nn.ModuleList([encoder, decoder, postnet]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
