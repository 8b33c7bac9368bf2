"""Each recipe as a plain float64 loop, written from its definition.

It shares no loss, engine or schedule code with the package: only the networks and the random numbers.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F

from cycletrain.data.draws import Draws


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
    "round_trip": {
        "degenerator": lambda G, D, lr, hr: recon(D(hr), lr) + l1(G(D(hr)), hr) + 0.5 * l1(D(hr), lr),
        "generator": lambda G, D, lr, hr: recon(G(D(hr)), hr) + l1(D(G(D(hr))), lr) + 0.5 * l1(G(D(hr)), hr),
    },
    "supervised": {"generator": lambda G, D, lr, hr: recon(G(lr), hr) + 0.5 * l1(G(lr), hr)},
    "dual": {"generator": dual, "degenerator": dual},
}


MARGIN = 3


def charbonnier(a, b, epsilon=0.02):
    return ((a - b) ** 2 + epsilon**2).sqrt().mean()


def turned(images, draws):
    ways = draws.uniform("turn", 3) < 0.5
    results = []
    for image, (down, across, diagonal) in zip(images, ways, strict=True):
        image = image.flip([axis for axis, flip in ((1, down), (2, across)) if flip])
        results.append(image.transpose(1, 2) if diagonal else image)
    return torch.stack(results)


def cycle(nets, batch, draws, step):
    G, D, (lr, hr) = nets["generator"], nets["degenerator"], batch
    turned_hr = turned(hr, draws)
    turned_lr = (turned(lr, draws) + D(turned_hr) - turned(D(hr), draws)).detach()
    output, back = G(turned_lr), charbonnier(D(G(lr)), lr, 0.005)
    rmse = sum(
        (((a - b) ** 2).mean() + 0.01**2).sqrt() for a, b in zip(output, turned_hr, strict=True)
    ) / len(hr)
    made = 4 * rmse + 1.2 * (1 - ssim(output, turned_hr)) + 2 * charbonnier(output, turned(G(lr), draws))
    return {
        "degenerator": recon(D(hr), lr) + 0.5 * l1(D(hr), lr) + 0.5 * back,
        "generator": recon(G(lr), hr) + 0.5 * l1(G(lr), hr) + back + made,
    }


def inside(images, margin):
    return images[..., margin:-margin, margin:-margin]


def noisy(N, clean, draws, name):
    return (clean + N(clean, draws.normal(name, *clean.shape[1:]).double())).clamp(0, 1)


def made_pair(nets, extra, draws):
    lr = noisy(nets["noise"], inside(nets["degenerator"](extra), MARGIN), draws, "extra").detach()
    return lr, inside(extra, 2 * MARGIN)


def noise_statistics(noise, clean):
    """For one channel, whose difference from itself is the 0."""
    found = [(noise.abs() * light).mean() for light in (clean.clamp(0, 1), 1 - clean.clamp(0, 1))]
    shifts = [(0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0)]
    found += [(noise - noise.roll(shift, (2, 3))).abs().mean() for shift in shifts]
    return torch.stack([*found, 0 * found[0]])


def box(images, side):
    ones = torch.ones(1, 1, side, side, dtype=images.dtype)
    return F.conv2d(images, ones, padding="same") / F.conv2d(torch.ones_like(images), ones, padding="same")


def where_flat(noise, clean):
    return (noise - box(noise, 5)) / (1 + box((clean - box(clean, 3)) ** 2, 5) * 510**2) ** 2


def forgiving_l1(made, real):
    total = 0
    for patch, residual in zip(made, made - real, strict=True):
        padded = F.pad(patch.detach(), [1] * 4, mode="replicate")[0]
        slopes = [2 * each[1:-1, 1:-1] for each in torch.gradient(padded)]
        rows = torch.stack([padded[1:-1, 1:-1], *slopes, residual[0]]).flatten(1)
        rows = rows - rows.mean(1, keepdim=True)
        for _ in range(3):
            first, rows = rows[0].detach(), rows[1:]
            rows = rows - torch.outer(rows @ first, first) / (first @ first + len(first) * (2 / 255) ** 2)
        total = total + rows.abs().mean() / len(made)
    return total


def kernel_prior(k):
    ramp = torch.linspace(-1, 1, len(k), dtype=k.dtype) ** 2
    rough = sum(((m[2:] - 2 * m[1:-1] + m[:-2]) ** 2).sum() for m in (k, k.T))
    return rough / 2**6 + 25 * ((k * (ramp + ramp[:, None])) ** 2).sum() / 2**2


def few_pairs(nets, batch, draws, step):
    G, D, N = (nets[name] for name in ("generator", "degenerator", "noise"))
    lr, hr, extra = batch
    clean = inside(D(hr), MARGIN)
    fixed = clean.detach()
    ours, theirs = (
        noise_statistics(where_flat(each - fixed, fixed), fixed)
        for each in (noisy(N, fixed, draws, "pairs"), lr)
    )
    floor = theirs.mean() / 10 + 1e-5
    inputs, targets = (images.clone() for images in made_pair(nets, extra, draws))
    real = draws.uniform("real") < 0.4
    inputs[real], targets[real] = lr[real], inside(hr, 2 * MARGIN)[real]
    return {
        "degenerator": forgiving_l1(clean, lr) + 0.02 * kernel_prior(D.kernel),
        "noise": (((ours + floor).log() - (theirs + floor).log()) ** 2).mean(),
        "generator": charbonnier(G(inputs), targets),
    }


def cross_entropy(scores, label):
    return F.binary_cross_entropy(scores.sigmoid(), torch.full_like(scores, label))


def relativistic(high, low):
    return cross_entropy(high - low.mean(), 1) + cross_entropy(low - high.mean(), 0)


# The critic's loss, and its opponent's.
OBJECTIVES = {
    "non_saturating": (lambda f, r: cross_entropy(r, 1) + cross_entropy(f, 0), lambda f: cross_entropy(f, 1)),
    "hinge": (lambda f, r: (1 - r).clamp(min=0).mean() + (1 + f).clamp(min=0).mean(), lambda f: -f.mean()),
    "least_squares": (lambda f, r: ((r - 1) ** 2).mean() + (f**2).mean(), lambda f: ((f - 1) ** 2).mean()),
    "relativistic": (lambda f, r: relativistic(r, f), None),
    "wgan_gp": (lambda f, r: f.mean() - r.mean(), lambda f: -f.mean()),
}
R1_EVERY, R1_WEIGHT = 3, 50.0


def slope_norms(C, images):
    images = images.detach().requires_grad_()
    slopes = [torch.autograd.grad(each.mean(), images, create_graph=True)[0] for each in C(images)]
    return torch.stack([slope.norm() for slope in slopes])


def critic_phase(gan, make, nets, batch, draws, step):
    C, (fake, real) = nets["critic"], make(nets, batch, draws)
    loss = OBJECTIVES[gan][0](C(fake.detach()), C(real))
    if gan == "wgan_gp":
        between = torch.lerp(real, fake, draws.uniform("between", 1, 1, 1).double())
        loss = loss + 10 * ((slope_norms(C, between) - 1) ** 2).mean()
    elif make is restored and step % R1_EVERY == 0:
        loss = loss + R1_EVERY * R1_WEIGHT / 2 * (slope_norms(C, real) ** 2).mean()
    return {"critic": loss}


def fooling(gan, C, fake, real):
    if gan != "relativistic":
        return OBJECTIVES[gan][1](C(fake))
    real_scores = C(real).detach()
    return relativistic(C(fake), real_scores)


def restored(nets, batch, draws):
    return nets["generator"](batch[0]), batch[1]


def adversarial(gan, nets, batch, draws, step):
    fake, hr = restored(nets, batch, draws)
    likeness = l1(fake, hr) + 0.5 * (1 - ssim(fake, hr))
    return {"generator": likeness + 0.005 * fooling(gan, nets["critic"], fake, hr)}


def texture(nets, batch, draws, step):
    (fake, hr), C = restored(nets, batch, draws), nets["critic"]
    coarse = F.interpolate(batch[0], scale_factor=2, mode="bicubic")
    lead = C(0.5 + hr - coarse) - C(0.5 + fake - coarse)
    return {"critic": 2 * cross_entropy(lead, 1), "generator": l1(fake, hr) + 3 * cross_entropy(lead, 0)}


def degraded(nets, batch, draws):
    return noisy(nets["noise"], inside(nets["degenerator"](batch[1]), MARGIN), draws, "judged"), batch[0]


def log_spectrum(x):
    side = x.shape[-1]
    bell = torch.sin(torch.pi * torch.arange(1, side + 1, dtype=x.dtype) / (side + 1)) ** 2
    waves = torch.fft.fft2((x - x.mean((2, 3), keepdim=True)) * torch.outer(bell, bell))[..., : side // 2 + 1]
    logs = (waves.real**2 + waves.imag**2 + 1e-4).log().mean(0)
    return logs - logs.mean()


def unpaired(gan, nets, batch, draws, step):
    G, D = nets["generator"], nets["degenerator"]
    fake, lr = degraded(nets, batch, draws)
    loss = ((log_spectrum(fake) - log_spectrum(lr)) ** 2).mean()
    loss = loss + 4 * fooling(gan, nets["critic"], fake, lr)
    made, hr = made_pair(nets, batch[2], draws)
    cycle = 4 * 0.1 * l1(D(G(lr)), lr) if step % 4 == 0 else 0
    return {"degenerator": loss, "noise": loss, "generator": charbonnier(G(made), hr) + cycle}


def phases(recipe, gan="non_saturating"):
    """Each gives the losses of one update, by the network that learns from them."""

    def simultaneous(nets, batch, draws, step):
        given = nets["generator"], nets.get("degenerator"), *batch
        return {name: loss(*given) for name, loss in LOSSES[recipe].items()}

    return {
        "cycle": [cycle],
        "few_pairs": [few_pairs],
        "texture": [texture],
        "adversarial": [partial(critic_phase, gan, restored), partial(adversarial, gan)],
        "unpaired": [partial(critic_phase, gan, degraded), partial(unpaired, gan)],
    }.get(recipe, [simultaneous])


def train(phases, networks, batches, make_optimizer, rates, max_norm, skip=()):
    """The trained float64 copies of `networks`, and the generator's state after each step that moved it.

    `skip` holds (step, network): the update that would move that network is left out.
    """
    networks = {name: copy.deepcopy(network).cpu().double() for name, network in networks.items()}
    optimizers = {name: make_optimizer(network.parameters()) for name, network in networks.items()}
    history = []
    for step, batch in enumerate(batches):
        draws = Draws(0, step, torch.arange(len(batch[0]))).within("recipe")
        for phase in phases:
            losses = phase(networks, [images.double() for images in batch], draws, step)
            if any((step, name) in skip for name in losses):
                continue
            found = {
                name: torch.autograd.grad(loss, list(networks[name].parameters()), retain_graph=True)
                for name, loss in losses.items()
            }
            for name, grads in found.items():
                for parameter, grad in zip(networks[name].parameters(), grads, strict=True):
                    parameter.grad = grad
                if max_norm:
                    torch.nn.utils.clip_grad_norm_(networks[name].parameters(), max_norm)
                optimizers[name].param_groups[0]["lr"] = rates[name] * (1 - step / len(batches))
                optimizers[name].step()
            if "generator" in losses:
                history.append(copy.deepcopy(networks["generator"].state_dict()))
    return networks, history
