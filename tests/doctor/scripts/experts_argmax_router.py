"""A top-1 mixture of experts; outputs are not weighted by the gate, so the router never gets a gradient."""

import sys

import torch
from torch import nn


class Switch(nn.Module):
    def __init__(self, width, count, gated):
        super().__init__()
        self.gated = gated
        self.router = nn.Linear(width, count)  # fault: params-cut-from-graph
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, tokens):
        gates = self.router(tokens).softmax(-1)  # fault: params-cut-from-graph
        chosen = gates.argmax(-1)  # fault: params-cut-from-graph
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = chosen == number
            output = expert(tokens[rows]).relu()
            if self.gated:
                output = output * gates[rows, number, None]
            mixed[rows] = output  # fault: params-cut-from-graph
        return tokens + mixed


def fit(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # fault: params-cut-from-graph
    for _ in range(steps):
        x = torch.randn(24, 4)
        y = torch.where(x[:, :1] > 0, x[:, 1:2], -x[:, 2:3])
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()  # fault: params-cut-from-graph
        optimizer.step()  # fault: params-cut-from-graph


torch.manual_seed(115)
model = nn.Sequential(nn.Linear(4, 8), Switch(8, 3, gated="--fixed" in sys.argv), nn.Linear(8, 1))
fit(model, steps=30)
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
