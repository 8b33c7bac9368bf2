"""The mechanism of https://github.com/photosynthesis-team/piq/issues/37, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def ssim_loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    ma, mb, aa, bb, ab = (F.avg_pool2d(v, 3, 1) for v in (a, b, a * a, b * b, a * b))
    light = (2 * ma * mb + 1e-4) / (ma * ma + mb * mb + 1e-4)
    structure = (2 * (ab - ma * mb) + 9e-4) / (aa - ma * ma + bb - mb * mb + 9e-4)
    index = (light * structure).mean()
    return 1 - index if FIXED else index  # fault: wrong-sign


restorer = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1), nn.Sigmoid())
opt = torch.optim.Adam(restorer.parameters(), lr=1e-2)

for _ in range(30):
    clean = F.interpolate(torch.rand(4, 1, 4, 4), size=8, mode="bilinear")
    loss = ssim_loss(restorer(clean + 0.05 * torch.randn_like(clean)), clean)  # fault: wrong-sign
    opt.zero_grad()
    loss.backward()  # fault: wrong-sign
    opt.step()  # fault: wrong-sign

weights = restorer.parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
