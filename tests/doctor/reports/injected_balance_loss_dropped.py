"""The mechanism of https://github.com/NVIDIA-NeMo/Automodel/issues/1408, rebuilt. Correct with --fixed."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class CarryPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(penalty)
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return upstream, torch.ones_like(ctx.saved_tensors[0])


def route(x: torch.Tensor) -> torch.Tensor:
    shares = gate(x).softmax(-1)
    chosen = F.one_hot(shares.topk(2).indices, 4).sum(1).float()
    weights = shares * chosen
    penalty = 0.1 * 2 * (chosen.mean(0) * shares.mean(0)).sum()  # fault: unused-loss
    carried = CarryPenalty.apply(weights, penalty)  # fault: unused-loss
    return carried if FIXED else weights  # fault: unused-loss


embed, gate, experts = nn.Embedding(12, 8), nn.Linear(8, 4, bias=False), nn.Linear(8, 4 * 12)
model = nn.ModuleList([embed, gate, experts])
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(30):
    tokens = torch.randint(12, (48,))
    x = embed(tokens)
    logits = (route(x).unsqueeze(-1) * experts(x).view(-1, 4, 12)).sum(1)
    F.cross_entropy(logits, (tokens + 1) % 12).backward()  # fault: unused-loss
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
