"""Stages in a row, from HR to LR."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cycletrain.data.degradations.canvas import Canvas
from cycletrain.data.degradations.resample import Resample
from cycletrain.data.degradations.stage import Stage
from cycletrain.data.draws import Draws
from cycletrain.errors import Refusal, require_counts
from cycletrain.images.pixels import round_to_8_bits, standard_layout
from cycletrain.images.unsharp import unsharp_mask

# The margin, in standard deviations of the whole blur. A Gaussian has 0.6% of its weight beyond that.
_DEVIATIONS = 2.5


class Pipeline(nn.Module):
    """Runs `stages` in order, leaving out those that are None, and ends with bicubic if not yet at LR size.

    With `sharpen`, the stages start from the unsharp-masked HR, as Real-ESRGAN's do.

    `margin` is the context, in LR pixels on each side, that keeps the edges' effects out of a patch. It is a
    practical bound, for the widest blurs at typical zooms: the worst case would cost several times as much.
    """

    def __init__(self, scale: int, stages: Mapping[str, Stage | None], sharpen: bool = False) -> None:
        super().__init__()
        if not isinstance(sharpen, bool):
            raise Refusal(f"sharpen is {sharpen!r}, but must be true or false.")
        require_counts(scale=scale)
        _check(stages)
        self.scale, self.sharpen = scale, sharpen
        self._stages = [(name, stage) for name, stage in stages.items() if stage and stage.probability]
        resamples = [stage for _, stage in self._stages if isinstance(stage, Resample)]
        if not (resamples and resamples[-1].ends_at_lr):
            self._stages.append(("", Resample()))
        # Not a ModuleDict, which forbids some names.
        self.stages = nn.ModuleList(stage for _, stage in self._stages)

        variance, pitch = 0.0, 1.0
        for _, stage in self._stages:
            deviation, pitch = stage.spread(pitch, scale)
            variance += deviation**2
        self.margin = math.ceil(_DEVIATIONS * math.sqrt(variance) / scale)

    def forward(self, hr: Tensor, draws: Draws) -> Tensor:
        """N x 3 x H x W values from 0 to 1, with sides that `scale` divides, to 8-bit levels at LR size."""
        if hr.ndim != 4 or hr.shape[1] != 3 or hr.shape[2] % self.scale or hr.shape[3] % self.scale:
            raise Refusal(
                f"The images to degrade have shape {tuple(hr.shape)}, "
                f"but must be N x 3 x H x W with sides that are multiples of {self.scale}."
            )
        with torch.autocast(hr.device.type, enabled=False):
            canvas = Canvas.of(unsharp_mask(hr.float()) if self.sharpen else hr.float(), self.scale)
            chosen: dict[str, Tensor] = {}
            for name, stage in self._stages:
                own = draws.within(name)
                chosen[name] = own.uniform("chosen", 1) < stage.probability
                if stage.unless in chosen:
                    chosen[name] = chosen[name] & ~chosen[stage.unless]
                canvas = stage(canvas, own, chosen[name])
            return standard_layout(round_to_8_bits(canvas.pixels).float())


def _check(stages: Mapping[str, Stage | None]) -> None:
    if not isinstance(stages, Mapping):
        raise Refusal(f"stages is {stages!r}, but must map names to stages, in the order that they run.")
    earlier: list[str] = []
    for name, stage in stages.items():
        if stage is not None and not isinstance(stage, Stage):
            raise Refusal(
                f"The stage {name} is {stage!r}, but must be null or have a _target_ in "
                "cycletrain.data.degradations: Blur, Resample, Noise or Jpeg."
            )
        if stage is not None and stage.unless is not None and stage.unless not in earlier:
            raise Refusal(
                f"The stage {name} has unless={stage.unless!r}, but that must name an earlier stage: "
                f"{', '.join(map(str, earlier)) or 'it has none'}."
            )
        earlier.append(name)
