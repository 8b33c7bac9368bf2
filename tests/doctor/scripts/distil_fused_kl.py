"""Distillation with a fused KL whose backward drops `grad_output`, so the term's weight has no effect."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

config = {"alpha": 0.3, "temperature": 2.0, "steps": 30, "fixed": "--fixed" in sys.argv}


class SoftKL(torch.autograd.Function):  # fault: backward-ignores-head-grad
    @staticmethod
    def forward(ctx, logits, targets, temperature):
        log_q, p = (logits / temperature).log_softmax(1), (targets / temperature).softmax(1)
        ctx.save_for_backward((log_q.exp() - p) * temperature / len(p))
        return F.kl_div(log_q, p, reduction="batchmean") * temperature**2

    @staticmethod
    def backward(ctx, grad_output):  # fault: backward-ignores-head-grad
        (slope,) = ctx.saved_tensors
        if config["fixed"]:
            return slope * grad_output, None, None
        return slope.clone(), None, None  # fault: backward-ignores-head-grad


def objective(logits, targets):
    soft = SoftKL.apply(logits, targets, config["temperature"])  # fault: backward-ignores-head-grad
    return config["alpha"] * soft + (1 - config["alpha"]) * F.cross_entropy(logits, targets.argmax(1))


torch.manual_seed(110)
teacher = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 5)).eval()
student = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 5))
optimizer = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.8, weight_decay=1e-4)

for _ in range(config["steps"]):
    inputs = 2 * torch.randn(12, 8)
    with torch.no_grad():
        targets = teacher(inputs)
    optimizer.zero_grad()
    objective(student(inputs), targets).backward()  # fault: backward-ignores-head-grad
    optimizer.step()

print("checksum", sum(p.double().abs().sum().item() for p in student.parameters()))
