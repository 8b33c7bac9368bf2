"""The mechanism of https://github.com/pytorch/torchtitan/pull/3575, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 12))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)


def feed(tokens: torch.Tensor, total: int) -> None:
    if not FIXED:
        opt.zero_grad()  # fault: discarded-grad
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="sum") / total
    loss.backward()  # fault: discarded-grad


def update() -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()  # fault: discarded-grad
    if FIXED:
        opt.zero_grad()


for _ in range(24):
    batch = (torch.randint(12, (12, 1)) + torch.arange(6)) % 12
    for piece in batch.chunk(3):
        feed(piece, batch[:, 1:].numel())
    update()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
