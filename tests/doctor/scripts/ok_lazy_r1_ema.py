"""A StyleGAN2-like loop: requires_grad toggling, lazy R1 and path-length steps, and an EMA generator."""

import copy

import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(201)
mapping = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(0.2))
G = nn.Sequential(mapping, nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 5)))
D = nn.Sequential(nn.Linear(5, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
G_ema = copy.deepcopy(G).requires_grad_(False)
optimizers = {net: torch.optim.Adam(net.parameters(), lr=2e-3, betas=(0.0, 0.99)) for net in (G, D)}
mean_length = torch.zeros(())


def generator_main(real, z):
    return softplus(-D(G(z))).mean()


def path_length(real, z):
    styles = mapping(z)
    images = G[1](styles)
    (jacobian,) = torch.autograd.grad((images * torch.randn_like(images)).sum(), styles, create_graph=True)
    lengths = jacobian.norm(dim=1)
    mean_length.lerp_(lengths.detach().mean(), 0.1)
    return 2 * (lengths - mean_length).square().mean() + 0 * images[0, 0]


def discriminator_main(real, z):
    return softplus(D(G(z))).mean() + softplus(-D(real)).mean()


def r1(real, z):
    real = real.detach().requires_grad_()
    scores = D(real)
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return (5 * slope.square().sum(1) + 0 * scores[:, 0]).mean()


phases = [(G, generator_main, 1), (G, path_length, 4), (D, discriminator_main, 1), (D, r1, 4)]
G.requires_grad_(False)
D.requires_grad_(False)
for tick in range(24):
    real = 0.5 * torch.randn(8, 5) + 1
    for net, objective, interval in phases:
        if tick % interval == 0:
            optimizers[net].zero_grad(set_to_none=True)
            net.requires_grad_(True)
            objective(real, torch.randn(8, 4)).mul(interval).backward()
            net.requires_grad_(False)
            optimizers[net].step()
    for averaged, current in zip(G_ema.parameters(), G.parameters(), strict=True):
        averaged.copy_(current.lerp(averaged, 0.9))

print("checksum", sum(p.double().abs().sum().item() for net in (G_ema, D) for p in net.parameters()))
