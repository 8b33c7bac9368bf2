"""A regressor with accumulation; its fused linear layer adds into `weight.grad` and returns the same sum."""

import sys

import torch
from torch import nn

ACCUMULATE_IN_KERNEL = "--fixed" not in sys.argv
MICRO_BATCHES = 2


class FusedLinearFn(torch.autograd.Function):  # fault: backward-writes-grad
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs.mm(weight.t())

    @staticmethod
    def backward(ctx, grad_output):  # fault: backward-writes-grad
        inputs, weight = ctx.saved_tensors
        grad_weight = grad_output.t().mm(inputs)
        if ACCUMULATE_IN_KERNEL:
            weight.grad.add_(grad_weight)  # fault: backward-writes-grad
        return grad_output.mm(weight), grad_weight  # fault: backward-writes-grad


class FusedLinear(nn.Linear):
    def forward(self, inputs):
        return FusedLinearFn.apply(inputs, self.weight) + self.bias  # fault: backward-writes-grad


torch.manual_seed(108)
net = nn.Sequential(nn.Linear(6, 10), nn.GELU(), FusedLinear(10, 10), nn.GELU(), nn.Linear(10, 1))
for parameter in net.parameters():
    parameter.grad = torch.zeros_like(parameter)
sgd = torch.optim.SGD(net.parameters(), lr=0.05)

for index, rows in enumerate(torch.randn(30 * MICRO_BATCHES, 8, 6), start=1):
    error = nn.functional.huber_loss(net(rows), rows[:, :1] - rows[:, 1:2].abs())
    (error / MICRO_BATCHES).backward()  # fault: backward-writes-grad
    if index % MICRO_BATCHES == 0:
        sgd.step()
        sgd.zero_grad(set_to_none=False)

print("checksum", sum(p.double().abs().sum().item() for p in net.parameters()))
