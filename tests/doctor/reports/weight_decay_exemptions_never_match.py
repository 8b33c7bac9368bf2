"""The mechanism of https://github.com/namisan/mt-dnn/pull/37, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential()
model.add_module("words", nn.EmbeddingBag(20, 16))
model.add_module("dense", nn.Linear(16, 16))
model.add_module("norm", nn.LayerNorm(16))
model.add_module("head", nn.Linear(16, 2))
EXEMPT = ("bias", "norm.weight")
decayed, spared = [], []
for name, p in model.named_parameters(prefix="network"):
    exempt = name.endswith(EXEMPT) if FIXED else name in EXEMPT  # fault: other-wrong-decay-group
    (spared if exempt else decayed).append(p)  # fault: other-wrong-decay-group
groups = [{"params": decayed, "weight_decay": 0.01}, {"params": spared, "weight_decay": 0.0}]
opt = torch.optim.AdamW(groups, lr=1e-2)  # fault: other-wrong-decay-group
for _ in range(30):
    tokens = torch.randint(20, (16, 5))
    loss = F.cross_entropy(model(tokens), ((tokens < 10).sum(1) > 2).long())
    opt.zero_grad()
    loss.backward()
    opt.step()  # fault: other-wrong-decay-group
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
