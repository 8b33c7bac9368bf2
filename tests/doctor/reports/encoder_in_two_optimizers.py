"""The mechanism of https://github.com/MishaLaskin/curl/issues/28, rebuilt. Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 6), nn.LayerNorm(6))
key_encoder = copy.deepcopy(encoder).requires_grad_(False)
bilinear = nn.Linear(6, 6, bias=False)
model = nn.ModuleList([encoder, bilinear])
encoder_optimizer = torch.optim.Adam(encoder.parameters(), lr=3e-3)  # fault: duplicate-optimizer
head_params = (bilinear if FIXED else model).parameters()  # fault: duplicate-optimizer
head_optimizer = torch.optim.Adam(head_params, lr=3e-3)  # fault: duplicate-optimizer

for _step in range(20):
    obs = torch.randn(16, 10)
    queries = encoder(obs + 0.2 * torch.randn_like(obs))
    with torch.no_grad():
        keys = key_encoder(obs + 0.2 * torch.randn_like(obs))
    loss = F.cross_entropy(queries @ bilinear(keys).T, torch.arange(16))
    encoder_optimizer.zero_grad()
    head_optimizer.zero_grad()
    loss.backward()  # fault: duplicate-optimizer
    encoder_optimizer.step()  # fault: duplicate-optimizer
    head_optimizer.step()  # fault: duplicate-optimizer
    with torch.no_grad():
        for slow, fast in zip(key_encoder.parameters(), encoder.parameters(), strict=True):
            slow.lerp_(fast, 0.05)
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
