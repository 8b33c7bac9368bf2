"""An fp16 forecaster with accumulation; a hand-written norm clip runs while the gradients are scaled."""

import sys

import torch
from torch import nn


def limit_norm(parameters, ceiling):
    grads = [p.grad for p in parameters if p.grad is not None]
    norm = torch.sqrt(sum(g.pow(2).sum() for g in grads))  # fault: scaled-grads-used-raw
    if norm > ceiling:
        for g in grads:
            g.mul_(ceiling / norm)  # fault: scaled-grads-used-raw


class Engine:
    def __init__(self, model, unscale_first):
        self.model, self.unscale_first = model, unscale_first
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2048.0)

    def accumulate(self, windows, share):
        with torch.autocast("cpu", dtype=torch.float16):
            forecast = self.model(windows[:, :-1])
        loss = share * nn.functional.mse_loss(forecast.float(), windows[:, -1:])
        self.scaler.scale(loss).backward()  # fault: scaled-grads-used-raw

    def apply(self):
        if self.unscale_first:
            self.scaler.unscale_(self.optimizer)
        limit_norm(self.model.parameters(), 1.0)  # fault: scaled-grads-used-raw
        self.scaler.step(self.optimizer)  # fault: scaled-grads-used-raw
        self.scaler.update()
        self.optimizer.zero_grad()


torch.manual_seed(119)
engine = Engine(nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 1)), "--fixed" in sys.argv)
for _ in range(30):
    waves = torch.sin(6.28 * torch.rand(16, 1) + 0.5 * torch.arange(8))
    for half in waves.chunk(2):
        engine.accumulate(half, share=0.5)
    engine.apply()
print("checksum", sum(p.double().abs().sum().item() for p in engine.model.parameters()))
