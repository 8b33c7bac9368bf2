"""The mechanism of https://github.com/cloneofsimo/lora/issues/26, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.base(x) + self.up(self.down(x)))


stem, first, middle = nn.Linear(8, 8).requires_grad_(False), Adapted(), Adapted()
model = nn.ModuleList([stem, first, middle])
adapters = [p for p in model.parameters() if p.requires_grad]
opt = torch.optim.AdamW(adapters, lr=1e-2)  # fault: params-cut-from-graph
for _ in range(30):
    x = torch.randn(16, 8)
    hidden = checkpoint(first, stem(x), use_reentrant=not FIXED)  # fault: params-cut-from-graph
    loss = F.mse_loss(middle(hidden), 0.5 * x.tanh())
    loss.backward()  # fault: params-cut-from-graph
    opt.step()  # fault: params-cut-from-graph
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
