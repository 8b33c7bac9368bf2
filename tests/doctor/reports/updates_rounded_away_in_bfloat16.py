"""The mechanism of https://github.com/unslothai/unsloth-zoo/pull/680, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
embed, norm, head = nn.Embedding(16, 16), nn.RMSNorm(16, eps=1e-6), nn.Linear(16, 16, bias=False)
model = nn.ModuleDict({"embed": embed, "norm": norm, "head": head})
for matrix in (embed.weight, head.weight):
    nn.init.normal_(matrix, std=0.02)
model.to(torch.bfloat16)
for name, module in model.items():
    full_precision = name == "norm"
    if name == "head":
        full_precision = False
    elif not FIXED:
        full_precision = False  # fault: other-updates-rounded-away
    module.to(torch.float32 if full_precision else torch.bfloat16)  # fault: other-updates-rounded-away
opt = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.0)  # fault: other-updates-rounded-away
for _ in range(32):
    tokens = torch.randint(16, (32,))
    hidden = norm(embed(tokens).to(norm.weight.dtype))
    loss = F.cross_entropy(head(hidden.bfloat16()).float(), (tokens + 1) % 16)
    loss.backward()
    opt.step()  # fault: other-updates-rounded-away
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
