"""The mechanism of https://github.com/k2-fsa/icefall/pull/1292, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class SelfClipping(torch.optim.Optimizer):
    def __init__(self, module: nn.Module, lr: float) -> None:
        super().__init__(module.parameters(), {"lr": lr})
        self.norms: list[torch.Tensor] = []

    def move(self, p: torch.Tensor, lr: float) -> None:
        velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
        p.sub_(velocity.lerp_(p.grad, 0.2), alpha=lr)  # fault: ineffective-clip

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        self.norms.append(torch.cat([p.grad.flatten() for p in group["params"]]).norm())
        shrink = (2 * torch.stack(self.norms).median() / self.norms[-1]).clamp(max=1)
        for p in group["params"]:
            grad = p.grad * shrink  # fault: ineffective-clip
            if FIXED:
                p.grad.copy_(grad)
            self.move(p, group["lr"])  # fault: ineffective-clip


model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5))
opt = SelfClipping(model, lr=0.1)  # fault: ineffective-clip
for step in range(32):
    frames = torch.randn(32, 10) * (8 if step % 8 == 7 else 1)  # Now and then a very loud batch.
    F.cross_entropy(model(frames), frames[:, :5].argmax(-1)).backward()
    opt.step()  # fault: ineffective-clip
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
