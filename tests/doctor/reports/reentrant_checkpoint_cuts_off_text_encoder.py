"""The mechanism of https://github.com/kohya-ss/sd-scripts/issues/91, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.base = nn.Linear(width_in, width_out).requires_grad_(False)
        self.down, self.up = nn.Linear(width_in, 2, bias=False), nn.Linear(2, width_out, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


tokens = nn.Embedding(10, 8).requires_grad_(False)
text = nn.Sequential(Adapted(8, 8), nn.GELU(), Adapted(8, 4))
unet = nn.Sequential(Adapted(11, 16), nn.SiLU(), Adapted(16, 6))
adapters = [p for net in (text, unet) for p in net.parameters() if p.requires_grad]
opt = torch.optim.AdamW(adapters, lr=1e-2)  # fault: params-cut-from-graph
latents = torch.randn(10, 6)

for _ in range(30):
    prompt, t, noise = torch.randint(10, (16,)), torch.rand(16, 1), torch.randn(16, 6)
    noisy = (1 - t).sqrt() * latents[prompt] + t.sqrt() * noise
    context = checkpoint(text, tokens(prompt), use_reentrant=not FIXED)  # fault: params-cut-from-graph
    loss = F.mse_loss(unet(torch.cat([noisy, t, context], 1)), noise)
    loss.backward()  # fault: params-cut-from-graph
    opt.step()  # fault: params-cut-from-graph
    opt.zero_grad()

weights = nn.ModuleList([text, unet]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
