"""The mechanism of https://github.com/gentaiscool/end2end-asr-pytorch/issues/4,
rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Warmed:
    def __init__(self, inner: torch.optim.Optimizer, peak: float, ramp: int) -> None:
        self.inner, self.peak, self.ramp, self.count = inner, peak, ramp, 0

    def step(self) -> None:
        self.count += 1
        for group in self.inner.param_groups:
            group["lr"] = self.peak * min(self.count / self.ramp, (self.ramp / self.count) ** 0.5)
        self.inner.step()


model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 6))
adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98))  # fault: other-schedule-bypassed
opt = Warmed(adam, peak=2e-2, ramp=8)  # fault: other-schedule-bypassed
for _ in range(32):
    frames = torch.randn(32, 10)
    opt.inner.zero_grad()
    F.cross_entropy(model(frames), frames[:, :6].argmax(-1)).backward()
    if FIXED:
        opt.step()
    else:
        opt.inner.step()  # fault: other-schedule-bypassed
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
