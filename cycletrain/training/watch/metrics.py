"""The user's own `metrics`, on the validation images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from cycletrain.errors import Refusal
from cycletrain.images.arrays import Pixels
from cycletrain.images.pixels import Color, as_floats, to_tensor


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
