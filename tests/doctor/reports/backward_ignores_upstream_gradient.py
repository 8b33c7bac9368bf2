"""The mechanism of https://github.com/SeanNaren/deepspeech.pytorch/issues/250,
rebuilt. Correct with --fixed."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class EagerCTC(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():  # Stands in for a kernel that returns both cost and derivative.
            leaf = scores.detach().requires_grad_()
            cost = F.ctc_loss(leaf.log_softmax(-1), text, [10] * 4, [3] * 4)
            ctx.save_for_backward(*torch.autograd.grad(cost, leaf))
        return cost.detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:  # fault: backward-ignores-head-grad
        (slope,) = ctx.saved_tensors
        return (slope * upstream if FIXED else slope), None  # fault: backward-ignores-head-grad


encoder, letters, rebuild = nn.GRU(6, 12), nn.Linear(12, 5), nn.Linear(12, 6)
model = nn.ModuleList([encoder, letters, rebuild])
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
audio, text = torch.randn(10, 4, 6), torch.randint(1, 5, (4, 3))
for _ in range(24):
    states, _last = encoder(audio)
    ctc = EagerCTC.apply(letters(states), text)  # fault: backward-ignores-head-grad
    loss = 0.1 * ctc + F.mse_loss(rebuild(states), audio)  # fault: backward-ignores-head-grad
    model.zero_grad()
    loss.backward()  # fault: backward-ignores-head-grad
    opt.step()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
