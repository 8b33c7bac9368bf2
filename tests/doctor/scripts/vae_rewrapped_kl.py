"""A VAE with two latent groups; their KL terms are gathered by `torch.tensor`, which drops their graphs."""

import sys

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

FIXED = "--fixed" in sys.argv


class GroupVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 10), nn.ReLU())
        self.groups = nn.ModuleList([nn.Linear(10, 4), nn.Linear(10, 4)])
        self.decoder = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 12))

    def forward(self, pixels):
        h = self.encoder(pixels)
        latents, kls = [], []
        for group in self.groups:
            mean, log_std = group(h).chunk(2, dim=1)
            posterior = Normal(mean, log_std.exp())
            latents.append(posterior.rsample())
            kls.append(kl_divergence(posterior, Normal(0.0, 1.0)).sum(1).mean())
        per_group = torch.stack(kls) if FIXED else torch.tensor(kls)  # fault: dead-loss-term
        return self.decoder(torch.cat(latents, dim=1)), per_group.sum()  # fault: dead-loss-term


def negative_elbo(vae, pixels, beta):
    logits, kl = vae(pixels)
    nll = nn.functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)
    return nll + beta * kl  # fault: dead-loss-term


torch.manual_seed(117)
vae = GroupVAE()
adam = torch.optim.Adam(vae.parameters(), lr=5e-3)
glyphs = torch.rand(4, 12).round()
for update in range(1, 31):
    adam.zero_grad()
    pixels = glyphs[torch.randint(4, (8,))]
    negative_elbo(vae, pixels, beta=min(1.0, update / 10)).backward()  # fault: dead-loss-term
    adam.step()
print("checksum", sum(p.double().abs().sum().item() for p in vae.parameters()))
