"""What a run's scores were taken on. Only runs that agree in it may be ranked against each other."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from cycletrain.config.keys import Config
from cycletrain.config.monitor import DEFAULT_MONITOR, prefix_of, summary_key

_Item = TypeVar("_Item")
# In dB, and in SSIM. Another device may round a pixel of synthetic LR the other way.
_SAME = 1e-3, 1e-4


@dataclass(frozen=True)
class Yardstick:
    """Bicubic's scores stand for the images, their LR and the scale. Runs of every release have them."""

    bicubic: tuple[float, ...] = ()
    data: str = ""
    """The validation data as the config names it, where there are no pairs of images to score bicubic on."""
    made_lr: bool = False
    """The run's own degenerator made the LR, so no other run has faced the same."""

    @classmethod
    def of(cls, scores: Mapping[str, Any], config: Config, *, made_lr: bool, by: str = "") -> "Yardstick":
        """Describe the images that the metric `by`, or else the run's monitor, is taken on.

        `scores` are by their logged names, or by those in summary.json.
        """
        data = config.get("data") or {}
        prefix = prefix_of(by or str(config.get("monitor", DEFAULT_MONITOR)), data.get("val_sets") or ())
        made_lr &= prefix == "val/"
        known = {summary_key(name): value for name, value in scores.items()}
        bicubic = [known.get(summary_key(f"{prefix}bicubic_{name}")) for name in ("psnr", "ssim")]
        if all(isinstance(score, int | float) for score in bicubic):
            return cls(tuple(score or 0.0 for score in bicubic), made_lr=made_lr)
        named = [data.get(key) for key in ("val_dataset", "val_hr", "val_lr")]
        named = named if any(named) else [data.get(key) for key in ("dataset", "hr", "lr")]
        return cls(data=repr([*named, config.get("scale")]), made_lr=made_lr)

    def is_like(self, other: "Yardstick") -> bool:
        differences = zip(self.bicubic, other.bicubic, _SAME, strict=False)
        alike = self.data == other.data and all(
            abs(ours - theirs) <= most for ours, theirs, most in differences
        )
        return alike and not (self.made_lr or other.made_lr)


def like_with_like(items: Iterable[_Item], yardstick: Callable[[_Item], Yardstick]) -> list[list[_Item]]:
    """The items, in sets whose scores compare. The largest set comes first."""
    sets: list[list[_Item]] = []
    for item in items:
        if found := next((group for group in sets if yardstick(group[0]).is_like(yardstick(item))), None):
            found.append(item)
        else:
            sets.append([item])
    return sorted(sets, key=len, reverse=True)
