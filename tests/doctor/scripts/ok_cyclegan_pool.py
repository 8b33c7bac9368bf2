"""A CycleGAN with image pools and spectrally normalised discriminators, frozen for the generators' turn."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


class Pool:
    def __init__(self, size):
        self.size, self.images = size, []

    def swap(self, image):
        self.images.append(image.detach())
        if len(self.images) <= self.size:
            return self.images[-1]
        return self.images.pop(random.randrange(len(self.images)))


def translator():
    return nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(3, 1, 1), nn.Tanh())


def patch_judge():
    return nn.Sequential(spectral_norm(nn.Conv2d(1, 3, 2, 2)), nn.LeakyReLU(0.2, True), nn.Conv2d(3, 1, 1))


random.seed(202)
torch.manual_seed(202)
into = nn.ModuleDict({"day": translator(), "night": translator()})
judges = nn.ModuleDict({"day": patch_judge(), "night": patch_judge()})
pools = {domain: Pool(6) for domain in into}
opt_into, opt_judges = (torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (into, judges))

for _ in range(28):
    real = {"day": torch.rand(1, 1, 4, 4), "night": -torch.rand(1, 1, 4, 4)}
    judges.requires_grad_(False)
    fake, total = {}, 0
    for source, target in (("day", "night"), ("night", "day")):
        fake[target] = into[target](real[source])
        total += (judges[target](fake[target]) - 1).square().mean()
        total += 10 * F.l1_loss(into[source](fake[target]), real[source])
    opt_into.zero_grad()
    total.backward()
    opt_into.step()

    judges.requires_grad_(True)
    opt_judges.zero_grad()
    for domain, judge in judges.items():
        replayed = pools[domain].swap(fake[domain])
        ((judge(real[domain]) - 1).square().mean() + judge(replayed).square().mean()).div(2).backward()
    opt_judges.step()

print("checksum", sum(p.double().abs().sum().item() for m in (into, judges) for p in m.parameters()))
