"""Scoring a run's networks on its validation images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from PIL import Image
from torch import nn

from cycletrain.errors import Refusal
from cycletrain.evaluation.kernel import kernel_plot
from cycletrain.evaluation.protocol import (
    Score,
    bicubic_output,
    can_score,
    mean_score,
    network_output,
    score,
    upscale,
)
from cycletrain.evaluation.resizer import Resizer
from cycletrain.evaluation.samples import Crops, sample_crops
from cycletrain.images.pixels import Color, ImagePair, round_to_8_bits
from cycletrain.runs.allocator import release_memory

_MOST_SAMPLES = 4
_LR_BORDER = 1
_CORNER = 16


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    """By their logged names, such as `val/psnr`."""
    samples: dict[str, Crops]
    kernel: Image.Image | None


class Validator:
    def __init__(
        self, pairs: Sequence[ImagePair], scale: int, color: Color, learned_lr: bool = False
    ) -> None:
        """With `learned_lr`, the networks being scored make the LR as well."""
        self._pairs, self._scale, self._color, self._learned_lr = pairs, scale, color, learned_lr
        self._bicubic = [] if learned_lr else self._score_bicubic(pairs)

    def rehearse(self, networks: Mapping[str, nn.Module]) -> None:
        """Find out now, not after the training, if some image cannot be scored.

        The largest tries the memory. Corners of the others try each size that a network may fail to divide.
        """
        trials = {(0, 0): max(self._pairs, key=lambda pair: pair.hr.size)}
        for pair in self._pairs:
            height, width = (min(side, _CORNER + side % _CORNER) for side in pair.lr.shape[:2])
            hr = pair.hr[: height * self._scale, : width * self._scale]
            trials[height, width] = ImagePair(pair.name, pair.lr[:height, :width], hr)
        for pair in trials.values():
            try:
                self._validate(networks, [pair])
            except Exception as error:
                raise Refusal(
                    f"The networks must take images of any size, but fail on the validation image "
                    f"{pair.name}: {error}"
                ) from error

    def validate(self, networks: Mapping[str, nn.Module]) -> Validation:
        return self._validate(networks, self._pairs)

    def _validate(self, networks: Mapping[str, nn.Module], pairs: Sequence[ImagePair]) -> Validation:
        scale, color = self._scale, self._color
        scores: dict[str, list[Score]] = defaultdict(list)
        samples: dict[str, Crops] = {}
        if self._learned_lr:
            pairs = [self._with_learned_lr(networks, pair, place) for place, pair in enumerate(pairs)]
        for pair in pairs:
            output = upscale(networks["generator"], pair, color)
            scores["val/"].append(score(output, pair.hr, scale))
            degraded = None
            if "degenerator" in networks:
                degraded = round_to_8_bits(network_output(networks["degenerator"], pair.hr, color))
                if can_score(pair.lr, _LR_BORDER):
                    scores["val/degenerator/"].append(score(degraded, pair.lr, _LR_BORDER))
                restored = network_output(networks["generator"], degraded, color)
                scores["val/round_trip/"].append(score(restored, pair.hr, scale))
            if len(samples) < _MOST_SAMPLES:
                samples[pair.name] = sample_crops(pair, output, degraded, color)
            release_memory()  # The steps have no use for blocks of a whole image's size.
        scores["val/bicubic_"] = self._bicubic or self._score_bicubic(pairs)
        means = {
            prefix + name: value
            for prefix, each in scores.items()
            for name, value in mean_score(each)._asdict().items()
        }
        kernel = kernel_plot(networks["degenerator"], scale, color) if "degenerator" in networks else None
        return Validation(means, samples, kernel)

    def _score_bicubic(self, pairs: Sequence[ImagePair]) -> list[Score]:
        return [score(bicubic_output(pair.lr, self._scale), pair.hr, self._scale) for pair in pairs]

    def _with_learned_lr(self, networks: Mapping[str, nn.Module], pair: ImagePair, place: int) -> ImagePair:
        camera = Resizer(self._scale, False, networks["degenerator"], self._color, networks["noise"])
        return replace(pair, lr=camera(pair.hr, seed=place))
