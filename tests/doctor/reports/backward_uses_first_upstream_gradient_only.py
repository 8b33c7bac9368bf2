"""The mechanism of https://github.com/linkedin/Liger-Kernel/issues/968, rebuilt. Correct with --fixed."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class FusedHeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, gold: torch.Tensor) -> torch.Tensor:
        logits = hidden @ weight.T
        ctx.save_for_backward(hidden, weight, logits.softmax(-1) - F.one_hot(gold, len(weight)))
        return F.cross_entropy(logits, gold, reduction="none")

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:  # fault: backward-ignores-head-grad
        hidden, weight, slope = ctx.saved_tensors
        slope = slope * (upstream[:, None] if FIXED else upstream[0])  # fault: backward-ignores-head-grad
        return slope @ weight, slope.T @ hidden, None  # fault: backward-ignores-head-grad


body, head = nn.Sequential(nn.Embedding(12, 10), nn.Tanh()), nn.Linear(10, 12, bias=False)
model = nn.ModuleList([body, head])
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(30):
    tokens = torch.randint(12, (24,))
    emphasis = torch.randint(3, (24,)).float()
    gold = (tokens + 1) % 12
    per_token = FusedHeadLoss.apply(body(tokens), head.weight, gold)  # fault: backward-ignores-head-grad
    loss = (per_token * emphasis).sum() / emphasis.sum()  # fault: backward-ignores-head-grad
    loss.backward()  # fault: backward-ignores-head-grad
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
