"""Two small coupled networks, and their losses."""

import torch
from torch import nn


def make_networks(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    layers = {
        "generator": nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 4)),
        "degenerator": nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)),
    }
    return nn.ModuleDict(layers).to(device, dtype)


def make_batch(step, dtype=torch.float32, device="cpu"):
    values = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)).to(device, dtype)
    return values[:, :2], values[:, 2:]


def losses(networks, batch):
    """Each loss depends on both networks, through one graph."""
    lr, hr = batch
    down = networks["degenerator"](hr)
    up = networks["generator"](down)
    again = networks["degenerator"](up)
    return {
        "degenerator": (down - lr).square().mean() + (up - hr).square().mean(),
        "generator": (up - hr).square().mean() + (again - lr).square().mean(),
    }


def true_gradients(networks, batch, owner, of=None):
    """From a forward of its own."""
    return torch.autograd.grad(losses(networks, batch)[of or owner], list(networks[owner].parameters()))


def plain_step(networks, optimizers, batch, owners=("generator", "degenerator"), max_norm=None):
    found = {owner: true_gradients(networks, batch, owner) for owner in owners}
    for owner in owners:
        for parameter, grad in zip(networks[owner].parameters(), found[owner], strict=True):
            parameter.grad = grad
        if max_norm:
            nn.utils.clip_grad_norm_(networks[owner].parameters(), max_norm)
        optimizers[owner].step()
        optimizers[owner].zero_grad()


def simultaneous(updater, both):
    updater.backward(both["degenerator"], "degenerator", retain_graph=True)
    updater.backward(both["generator"], "generator")
    return updater.step()


def make_optimizers(networks, kind=torch.optim.Adam, **options):
    rates = {"generator": 0.02, "degenerator": 0.005}
    return {name: kind(network.parameters(), lr=rates[name], **options) for name, network in networks.items()}


def assert_same(networks, reference, atol):
    torch.testing.assert_close(
        networks.state_dict(),
        reference.state_dict(),
        rtol=0,
        atol=atol,
        check_dtype=False,
        check_device=False,
    )
