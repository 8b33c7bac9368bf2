"""The mechanism of https://github.com/CompVis/taming-transformers/issues/57, rebuilt.
Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(12, 16), nn.SiLU(), nn.Linear(16, 3))
decoder = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 12))
codebook = nn.Embedding(8, 3)
nn.init.uniform_(codebook.weight, -1 / 8, 1 / 8)
opt = torch.optim.Adam([*encoder.parameters(), *codebook.parameters(), *decoder.parameters()], lr=5e-3)
patterns = torch.randn(6, 12)
BETA = 0.25

for _ in range(32):
    image = patterns[torch.randint(6, (24,))] + 0.1 * torch.randn(24, 12)
    z = encoder(image)
    with torch.no_grad():
        nearest = torch.cdist(z, codebook.weight).argmin(1)
    code = codebook(nearest)
    commit, embed = F.mse_loss(z, code.detach()), F.mse_loss(code, z.detach())
    vq_loss = BETA * commit + embed if FIXED else commit + BETA * embed  # fault: other-swapped-stop-gradients
    loss = F.l1_loss(decoder(z + (code - z).detach()), image) + vq_loss  # fault: other-swapped-stop-gradients
    opt.zero_grad()
    loss.backward()  # fault: other-swapped-stop-gradients
    opt.step()

weights = nn.ModuleList([encoder, codebook, decoder]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
