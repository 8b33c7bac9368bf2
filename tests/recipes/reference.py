"""Each recipe as a plain float64 loop, written from its definition.

It shares no loss, engine or schedule code with the package, and runs every forward again for each gradient.
"""

import copy

import torch
import torch.nn.functional as F


def ssim(a, b):
    bell = torch.exp(-((torch.arange(11, dtype=torch.float64) - 5) ** 2) / 4.5)
    window = (torch.outer(bell, bell) / bell.sum() ** 2)[None, None]

    def mean(x):
        return F.conv2d(x.flatten(0, 1)[:, None], window)

    mean_a, mean_b = mean(a), mean(b)
    variances = mean(a * a) - mean_a**2 + mean(b * b) - mean_b**2
    covariance = mean(a * b) - mean_a * mean_b
    top = (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4)
    return (top / ((mean_a**2 + mean_b**2 + 1e-4) * (variances + 9e-4))).mean()


def l1(a, b):
    return (a - b).abs().mean()


def recon(a, b):
    return 0.1 * ((a - b) ** 2 + 0.001**2).sqrt().mean() + 0.9 * (1 - ssim(a, b))


def dual(G, D, lr, hr):
    return l1(G(lr), hr) + 0.1 * l1(D(G(lr)), lr)


LOSSES = {
    "cycle": {
        "degenerator": lambda G, D, lr, hr: recon(D(hr), lr) + l1(G(D(hr)), hr) + 0.5 * l1(D(hr), lr),
        "generator": lambda G, D, lr, hr: recon(G(D(hr)), hr) + l1(D(G(D(hr))), lr) + 0.5 * l1(G(D(hr)), hr),
    },
    "supervised": {"generator": lambda G, D, lr, hr: recon(G(lr), hr) + 0.5 * l1(G(lr), hr)},
    "dual": {"generator": dual, "degenerator": dual},
}


def train(recipe, networks, batches, make_optimizer, rates, max_norm, skip=()):
    """The trained float64 copies of `networks`, and the generator's state after each step that moved it."""
    networks = {name: copy.deepcopy(network).cpu().double() for name, network in networks.items()}
    optimizers = {name: make_optimizer(network.parameters()) for name, network in networks.items()}
    history = []
    for step, (lr, hr) in enumerate(batches):
        if step in skip:
            continue
        given = networks["generator"], networks.get("degenerator"), lr.double(), hr.double()
        found = {
            name: torch.autograd.grad(loss(*given), list(networks[name].parameters()))
            for name, loss in LOSSES[recipe].items()
        }
        for name, grads in found.items():
            for parameter, grad in zip(networks[name].parameters(), grads, strict=True):
                parameter.grad = grad
            if max_norm:
                torch.nn.utils.clip_grad_norm_(networks[name].parameters(), max_norm)
            optimizers[name].param_groups[0]["lr"] = rates[name] * (1 - step / len(batches))
            optimizers[name].step()
        history.append(copy.deepcopy(networks["generator"].state_dict()))
    return networks, history
