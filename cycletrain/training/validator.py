"""Scoring a run's networks on its validation images, with our scores and the user's `metrics`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchmetrics import Metric

from cycletrain.config.monitor import in_set
from cycletrain.engine.allocator import release_memory
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation import outputs
from cycletrain.evaluation.blank import WithoutBlanks
from cycletrain.evaluation.kernel import kernel_plot
from cycletrain.evaluation.perceptual import PerceptualScores
from cycletrain.evaluation.protocol import Score, can_score, mean_score, rgb_scores, score
from cycletrain.evaluation.resizer import Resizer
from cycletrain.evaluation.samples import Crops, sample_crops
from cycletrain.images.arrays import ImagePair, Pixels
from cycletrain.images.pixels import Color, as_floats, to_tensor
from cycletrain.training.build.data import Data
from cycletrain.training.build.job import Job
from cycletrain.training.build.plugins import make_metrics

_MOST_SAMPLES = 4
_LR_BORDER = 1
_CORNER = 16


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    """By their logged names, such as `val/psnr`."""
    samples: dict[str, Crops]
    kernel: Image.Image | None
    images: list[tuple[str, Score, Score]] = field(default_factory=list)
    """Each image's name, the generator's score on it, and bicubic's."""


class Validator:
    def __init__(
        self,
        data: Data,
        scale: int,
        color: Color,
        metrics: Mapping[str, Callable[..., Any]],
        perceptual: PerceptualScores,
    ) -> None:
        pairs, learned_lr = data.validation, data.learned_validation
        self._pairs, self._scale, self._color, self._learned_lr = pairs, scale, color, learned_lr
        self._metrics, self._perceptual = UserMetrics(metrics), perceptual
        self.latest: Validation | None = None
        self.names: set[str] = set()
        """Of the scores, once it has rehearsed."""
        refuse_all("The validation data", perceptual.size_problems(pairs.sources))
        self._counted = WithoutBlanks(pairs, scale, has_lr=not learned_lr)
        plain = replace(data, learned_validation=False, linear=None, validation_sets={})
        self._sets = {
            name: Validator(replace(plain, validation=images), scale, color, metrics, perceptual)
            for name, images in data.validation_sets.items()
        }
        if (metrics or perceptual.names) and not (pairs or self._sets):
            raise Refusal(
                "metrics compare the generator's output with its target, but this run validates on "
                "no pairs of images."
            )
        self._bicubic: list[Score] = []
        self._bicubic_others: list[dict[str, float]] = []
        self._linear = data.linear(pairs) if data.linear and pairs else []

    def rehearse(self, networks: Mapping[str, nn.Module]) -> None:
        """Find out now, not after the training, if some image cannot be scored.

        The largest tries the memory. Small stand-ins try each size that a network may fail to divide.
        """
        for name, validator in self._sets.items():
            validator.rehearse({"generator": networks["generator"]})
            self.names.update(in_set(score_name, name) for score_name in validator.names)
        if not self._pairs:
            return
        sources, scale = self._pairs.sources, self._scale
        largest = self._pairs[max(range(len(sources)), key=lambda place: prod(sources[place].size))]
        trials = {(0, 0): largest}
        for source in sources:
            height, width = (min(side // scale, _CORNER + side // scale % _CORNER) for side in source.size)
            lr, hr = (np.full((height * unit, width * unit, 3), 128, np.uint8) for unit in (1, scale))
            trials[height, width] = ImagePair(source.name, lr, hr)
        for size, pair in trials.items():
            try:
                # A user's metric may need more than a corner.
                metrics = self._metrics if size == (0, 0) else None
                self.names.update(self._validate(networks, [pair], metrics, pictures=False).scores)
            except MetricFailed:
                raise
            except Exception as error:
                raise Refusal(
                    f"The networks must take images of any size, but fail on the validation image "
                    f"{pair.name}: {error}"
                ) from error

    def validate(self, networks: Mapping[str, nn.Module]) -> Validation:
        """Score the main validation images, and then the generator alone on each of `data.val_sets`."""
        found = Validation({}, {}, None)
        if self._pairs:
            pairs = self._counted.with_progress("Validating")
            found = self.latest = self._validate(networks, pairs, self._metrics, pictures=True)
        for name, validator in self._sets.items():
            scores = validator.validate({"generator": networks["generator"]}).scores
            found.scores.update({in_set(score_name, name): value for score_name, value in scores.items()})
        return found

    def _validate(
        self,
        networks: Mapping[str, nn.Module],
        pairs: Iterable[ImagePair],
        metrics: "UserMetrics | None",
        *,
        pictures: bool,
    ) -> Validation:
        """Without `metrics`, it computes no RGB or perceptual scores either."""
        scale, color, others = self._scale, self._color, []
        scores: dict[str, list[Score]] = defaultdict(list)
        samples: dict[str, Crops] = {}
        names, bicubic, bicubic_others = list[str](), list[Score](), list[dict[str, float]]()
        if pictures and not self._learned_lr:  # The same images every time, so bicubic is scored once.
            bicubic, bicubic_others = self._bicubic, self._bicubic_others
        for pair in pairs:
            if self._learned_lr:
                pair = self._with_learned_lr(networks, pair, len(names))
            names.append(pair.name)
            if len(bicubic) < len(names):
                output = outputs.bicubic_output(pair.lr, scale)
                bicubic.append(score(output, pair.hr, scale))
                bicubic_others.append(self._other_scores(output, pair) if pictures else {})
                del output
            output = outputs.upscale(networks["generator"], pair, color)
            scores["val/"].append(score(output, pair.hr, scale))
            if metrics:
                metrics.update(output, pair.hr, color)
                others.append(self._other_scores(output, pair))
            degraded = None
            if "degenerator" in networks:
                degraded = outputs.degraded(networks["degenerator"], pair.hr, color, scale)
                if can_score(pair.lr, _LR_BORDER):
                    scores["val/degenerator/"].append(score(degraded, pair.lr, _LR_BORDER))
            if pictures and len(samples) < _MOST_SAMPLES:
                samples[pair.name] = sample_crops(pair, output, degraded, color)
            if degraded is not None:
                del output
                output = outputs.enlarged(networks["generator"], degraded, color, scale)
                scores["val/round_trip/"].append(score(output, pair.hr, scale))
            del pair, output, degraded
            release_memory()  # The steps have no use for blocks of a whole image's size.
        scores["val/bicubic_"] = bicubic
        if self._linear:
            scores["val/linear_"] = [self._linear[place] for place in self._counted.places] or self._linear
        means = {
            prefix + name: value
            for prefix, each in scores.items()
            for name, value in mean_score(each)._asdict().items()
        }
        if metrics:
            for prefix, images in (("val/", others), ("val/bicubic_", bicubic_others)):
                means |= {prefix + name: fmean(image[name] for image in images) for name in images[0]}
            means |= metrics.take()
        kernel = (
            kernel_plot(networks["degenerator"], scale, color)
            if pictures and "degenerator" in networks
            else None
        )
        by_image = zip(names, scores["val/"], scores["val/bicubic_"], strict=False)
        return Validation(means, samples, kernel, list(by_image))

    def _other_scores(self, output: Tensor, pair: ImagePair) -> dict[str, float]:
        in_rgb = rgb_scores(output, pair.hr, self._scale) if self._color == "rgb" else {}
        return in_rgb | self._perceptual(output, pair)

    def _with_learned_lr(self, networks: Mapping[str, nn.Module], pair: ImagePair, place: int) -> ImagePair:
        camera = Resizer(self._scale, False, networks["degenerator"], self._color, networks.get("noise"))
        return replace(pair, lr=camera(pair.hr, seed=place))


def make_validator(job: Job) -> Validator:
    """Builds the run's validator, and tries it on the networks before they are trained."""
    asked = job.start.settings
    perceptual = PerceptualScores(asked.perceptual_metrics, asked.perceptual.weights, "perceptual.weights")
    validator = Validator(job.data, asked.scale, asked.color, make_metrics(asked), perceptual)
    validator.rehearse(job.recipe.to(job.hardware.device).results())
    return validator


class MetricFailed(Refusal):
    pass


class UserMetrics:
    """A `Metric` sees every image and is then computed. Any other callable is averaged over the images."""

    def __init__(self, metrics: Mapping[str, Callable[..., Any]]) -> None:
        self._metrics = metrics
        self._values: dict[str, list[float]] = defaultdict(list)
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.eval()
            if isinstance(metric, Metric):
                metric.distributed_available_fn = lambda: False  # The leader validates alone.

    @torch.no_grad()
    def update(self, output: Tensor, truth: Pixels, color: Color) -> None:
        for name, metric in self._metrics.items():
            pair = as_floats(output).clamp(0, 1), to_tensor(truth, color).to(output.device)
            with _naming(name):
                if isinstance(metric, nn.Module):
                    metric.to(output.device)
                if isinstance(metric, Metric):
                    metric.update(*pair)
                else:
                    self._note(name, metric(*pair))

    def take(self) -> dict[str, float]:
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric):
                with _naming(name):
                    self._note(name, metric.compute())
                metric.reset()
        values, self._values = self._values, defaultdict(list)
        return {f"val/{name}": fmean(each) for name, each in values.items()}

    def _note(self, name: str, value: Any) -> None:
        named = (
            {f"{name}/{key}": each for key, each in value.items()}
            if isinstance(value, Mapping)
            else {name: value}
        )
        for key, each in named.items():
            self._values[key].append(float(each))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MetricFailed(
            f"metrics.{name} must make one number of (prediction, target), each 1 x C x H x W, but: {error}"
        ) from error
