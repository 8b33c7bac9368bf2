"""A CycleGAN that clears gradients once per iteration, so the discriminators step on the generators' too."""

import itertools
import sys

import torch
from torch import nn


def convnet(channels):
    return nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv1d(4, channels, 1))


def lsgan(scores, target):
    return (scores - target).pow(2).mean()


class CycleTrainer:
    def __init__(self, fixed):
        self.fixed = fixed
        self.nets = self.to_b, self.to_a, self.judge_a, self.judge_b = [convnet(c) for c in (2, 2, 1, 1)]
        generators = itertools.chain(self.to_b.parameters(), self.to_a.parameters())
        judges = itertools.chain(self.judge_a.parameters(), self.judge_b.parameters())
        self.optimizer_g = torch.optim.Adam(generators, lr=2e-3, betas=(0.5, 0.999))
        self.optimizer_d = torch.optim.Adam(judges, lr=2e-3, betas=(0.5, 0.999))

    def update_generators(self, a, b):
        fake_b, fake_a = self.to_b(a), self.to_a(b)
        fooling = lsgan(self.judge_b(fake_b), 1) + lsgan(self.judge_a(fake_a), 1)  # fault: cross-loss-leak
        cycle = (self.to_a(fake_b) - a).abs().mean() + (self.to_b(fake_a) - b).abs().mean()
        (fooling + 10 * cycle).backward()  # fault: cross-loss-leak
        self.optimizer_g.step()
        return fake_a.detach(), fake_b.detach()

    def update_judges(self, a, b, fake_a, fake_b):
        if self.fixed:
            self.optimizer_d.zero_grad()
        for judge, real, fake in ((self.judge_a, a, fake_a), (self.judge_b, b, fake_b)):
            (0.5 * (lsgan(judge(real), 1) + lsgan(judge(fake), 0))).backward()  # fault: cross-loss-leak
        self.optimizer_d.step()  # fault: cross-loss-leak

    def iterate(self, a, b):
        self.optimizer_g.zero_grad()
        self.optimizer_d.zero_grad()  # fault: cross-loss-leak
        self.update_judges(a, b, *self.update_generators(a, b))


torch.manual_seed(112)
trainer = CycleTrainer("--fixed" in sys.argv)
for _ in range(30):
    trainer.iterate(torch.rand(1, 2, 8), torch.randn(1, 2, 8).cumsum(2) / 3)
print("checksum", sum(p.double().abs().sum().item() for net in trainer.nets for p in net.parameters()))
