"""Two losses balanced by gradient norm; the cross-entropy's backward overwrites its softmax, then reruns."""

import sys

import torch
from torch import nn

IN_PLACE = "--fixed" not in sys.argv


class LeanXent(torch.autograd.Function):  # fault: backward-consumes-state
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.softmax, ctx.labels = logits.softmax(1), labels  # fault: backward-consumes-state
        return -ctx.softmax.gather(1, labels[:, None]).log().mean()

    @staticmethod
    def backward(ctx, scale):  # fault: backward-consumes-state
        buffer = ctx.softmax if IN_PLACE else ctx.softmax.clone()  # fault: backward-consumes-state
        buffer[torch.arange(len(buffer)), ctx.labels] -= 1  # fault: backward-consumes-state
        return buffer * (scale / len(buffer)), None


def pull(loss, weight):
    return torch.autograd.grad(loss, weight, retain_graph=True)[0].norm()  # fault: backward-consumes-state


def make_step(encoder, decoder, probe, optimizer):
    def step(x, labels):
        code = encoder(x).tanh()
        rebuild = (decoder(code) - x).pow(2).mean()
        classify = LeanXent.apply(probe(code), labels)  # fault: backward-consumes-state
        balance = (pull(rebuild, encoder.weight) / (pull(classify, encoder.weight) + 1e-4)).clamp(max=10)
        optimizer.zero_grad()
        (rebuild + balance * classify).backward()  # fault: backward-consumes-state
        optimizer.step()

    return step


torch.manual_seed(111)
parts = nn.ModuleList([nn.Linear(9, 5), nn.Linear(5, 9), nn.Linear(5, 3)])
step = make_step(*parts, torch.optim.RAdam(parts.parameters(), lr=0.02))
for x in torch.randn(30, 10, 9):
    step(x, x[:, :3].argmax(1))
print("checksum", sum(p.double().abs().sum().item() for p in parts.parameters()))
