"""A VQ-VAE with a straight-through quantiser, and unused codes restarted through `.data` after a step."""

import torch
import torch.nn.functional as F
from torch import nn


class Quantiser(nn.Module):
    def __init__(self, codes, width):
        super().__init__()
        self.book = nn.Embedding(codes, width)
        self.register_buffer("hits", torch.zeros(codes))

    def forward(self, z):
        nearest = torch.cdist(z, self.book.weight).argmin(1)
        self.hits += nearest.bincount(minlength=len(self.hits))
        snapped = self.book(nearest)
        loss = F.mse_loss(snapped, z.detach()) + 0.25 * F.mse_loss(z, snapped.detach())
        return z + (snapped - z).detach(), loss

    def restart_unused(self, z):
        unused = self.hits == 0
        self.book.weight.data[unused] = z.data[: int(unused.sum())]
        self.hits.zero_()


torch.manual_seed(203)
vqvae = nn.ModuleDict({"enc": nn.Linear(10, 3), "vq": Quantiser(8, 3), "dec": nn.Linear(3, 10)})
optimizer = torch.optim.Adam(vqvae.parameters(), lr=0.01)
data = torch.randn(30, 16, 2) @ torch.randn(2, 10)
variance = data.var()
history = []

for step, patches in enumerate(data, start=1):
    z = vqvae.enc(patches)
    quantised, vq_loss = vqvae.vq(z)
    loss = F.mse_loss(vqvae.dec(quantised), patches) / variance + vq_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history.append(loss.detach())
    if step % 4 == 0:
        vqvae.vq.restart_unused(z)

print("checksum", sum(p.double().abs().sum().item() for p in vqvae.parameters()))
