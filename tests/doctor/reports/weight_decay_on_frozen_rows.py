"""The mechanism of https://github.com/huggingface/diffusers/issues/1009, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

NEW_TOKEN = 11
table = nn.Embedding(12, 6)
unet = nn.Sequential(nn.Linear(11, 24), nn.SiLU(), nn.Linear(24, 4)).requires_grad_(False).eval()
opt = torch.optim.AdamW(table.parameters(), lr=2e-2, weight_decay=1e-2)  # fault: other-frozen-rows-decay
vocabulary = table.weight.detach()[:NEW_TOKEN].clone()
concept = torch.randn(4)

for _ in range(32):
    prompt = torch.randint(NEW_TOKEN, (16, 3))
    prompt[:, -1] = NEW_TOKEN
    t, noise = torch.rand(16, 1), torch.randn(16, 4)
    noisy = (1 - t).sqrt() * concept + t.sqrt() * noise
    loss = F.mse_loss(unet(torch.cat([noisy, t, table(prompt).mean(1)], 1)), noise)
    loss.backward()
    table.weight.grad[:NEW_TOKEN] = 0  # fault: other-frozen-rows-decay
    opt.step()  # fault: other-frozen-rows-decay
    opt.zero_grad()
    if FIXED:
        with torch.no_grad():
            table.weight[:NEW_TOKEN] = vocabulary

weights = table.parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
