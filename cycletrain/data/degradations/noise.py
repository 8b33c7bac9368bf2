"""Sensor noise. kornia's draws from torch's generator, so it cannot follow a sample's place."""

import torch
from kornia.color import rgb_to_y
from torch import Tensor

from cycletrain.data.degradations.canvas import Canvas
from cycletrain.data.degradations.chance import Names, Numbers, Range, choose, parse_choice, parse_probability
from cycletrain.data.degradations.stage import Stage
from cycletrain.data.draws import Draws

KINDS = ("gaussian", "poisson")


class Noise(Stage):
    """Sigmas are in 8-bit levels. A share `grey` of the samples gets the same noise in all three channels.

    "poisson" is the normal approximation to photon noise: its variance is proportional to brightness, and
    `poisson_sigma`, by default `sigma`, is its deviation at white.
    """

    def __init__(
        self,
        *,
        kinds: Names = "gaussian",
        sigma: Numbers = (0, 10),
        poisson_sigma: Numbers | None = None,
        grey: float = 0,
        probability: float = 1,
        unless: str | None = None,
    ) -> None:
        super().__init__(probability, unless)
        self.kinds = parse_choice("Noise's kinds", kinds, KINDS)
        self.sigma = Range.parse("Noise's sigma", sigma, 0, 255)
        at_white = sigma if poisson_sigma is None else poisson_sigma
        self.poisson_sigma = Range.parse("Noise's poisson_sigma", at_white, 0, 255)
        self.grey = parse_probability("Noise's grey", grey)

    def forward(self, canvas: Canvas, draws: Draws, chosen: Tensor) -> Canvas:
        kind, sigma, grey = draws.uniform("strength", 3, 1, 1, 1).unbind(1)
        grey = grey < self.grey
        sigmas = {"gaussian": self.sigma.at(sigma)}
        if "poisson" in self.kinds:
            brightness = torch.where(grey, rgb_to_y(canvas.pixels), canvas.pixels).clamp(0, 1)
            sigmas["poisson"] = self.poisson_sigma.at(sigma) * brightness.sqrt()
        noise = draws.normal("noise", *canvas.pixels.shape[1:])
        noise = torch.where(grey, noise[:, :1], noise) * choose(self.kinds, kind, sigmas)
        return canvas.painted((canvas.pixels + noise / 255).clamp(0, 1), chosen)
