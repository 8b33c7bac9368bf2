"""The mechanism of https://github.com/huggingface/transformers/pull/3532, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 16), nn.GELU())


def grow_vocabulary(size: int) -> None:
    old, larger = model[0], nn.Embedding(size, 16)
    with torch.no_grad():
        larger.weight[: old.num_embeddings] = old.weight
    model[0] = larger  # fault: optimizer-coverage


if FIXED:
    grow_vocabulary(15)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)  # fault: optimizer-coverage
if not FIXED:
    grow_vocabulary(15)  # fault: optimizer-coverage
for _ in range(30):
    tokens = torch.randint(15, (32,))
    loss = F.cross_entropy(F.linear(model(tokens), model[0].weight), (tokens + 1) % 15)
    loss.backward()  # fault: optimizer-coverage
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()  # fault: optimizer-coverage
    model.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
