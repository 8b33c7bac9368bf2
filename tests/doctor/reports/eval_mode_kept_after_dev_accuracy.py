"""The mechanism of https://github.com/asyml/texar-pytorch/issues/310, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(
    nn.EmbeddingBag(20, 16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 2)
)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
dev = torch.randint(20, (32, 5))


def sentiment(tokens: torch.Tensor) -> torch.Tensor:
    return ((tokens < 10).sum(1) > 2).long()


@torch.no_grad()
def evaluate() -> float:
    model.eval()  # fault: wrong-mode
    return (model(dev).argmax(1) == sentiment(dev)).float().mean().item()


model.train()
for step in range(1, 33):
    tokens = torch.randint(20, (16, 5))
    loss = F.cross_entropy(model(tokens), sentiment(tokens))  # fault: wrong-mode
    loss.backward()  # fault: wrong-mode
    opt.step()  # fault: wrong-mode
    opt.zero_grad()
    if step % 8 == 0:
        print("dev accuracy", evaluate())  # fault: wrong-mode
        if FIXED:
            model.train()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
