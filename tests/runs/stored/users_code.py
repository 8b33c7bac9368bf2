"""A user's network and recipe, written against format 1's release. It never changes."""

import torch
from torch import nn

from cycletrain.recipes import Pair, Recipe


class Subpixel(nn.Sequential):
    def __init__(self, channels, scale):
        super().__init__(nn.Conv2d(channels, channels * scale**2, 3, padding=1), nn.PixelShuffle(scale))
        nn.init.constant_(self[0].weight, 1 / 9)
        nn.init.zeros_(self[0].bias)


class Separate(Recipe):
    comparisons = {"degenerator": ("reconstruction",), "generator": ("reconstruction",)}

    def __init__(self, factor=2.0):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor))

    def variant(self, step):
        return "plain"

    def training_step(self, batch: Pair):
        for lr, hr in self.parts(batch):
            loss = self.total("generator", reconstruction=(self.generator(lr), hr))
            self.updater.backward(self.factor * loss, "generator")
            loss = self.total("degenerator", reconstruction=(self.degenerator(hr), lr))
            self.updater.backward(loss, "degenerator")
        self.updater.step()
