"""What must be said beside a run's scores."""

from collections.abc import Mapping

from cycletrain.config.monitor import PERCEPTUAL, baseline_of
from cycletrain.config.settings import Settings

MADE_LR = (
    "These scores are on LR that the run's own degenerator made. They show the generator's progress, and say "
    "nothing of real photos. For that, set data.val_hr and data.val_lr."
)
_BASELINES = {"val/bicubic_psnr": "bicubic interpolation", "val/linear_psnr": "a 9 x 9 linear filter"}


def compare_with_baselines(scores: Mapping[str, float], settings: Settings) -> str | None:
    """A warning that names the baselines which the run has lost to, if there are any.

    A GAN gives up PSNR on purpose, so where its monitor is a perceptual score, it is judged by that.
    """
    name = settings.monitor.removeprefix(settings.monitor_prefix)
    if settings.is_gan and name in PERCEPTUAL and baseline_of(settings.monitor) in scores:
        ours, theirs = scores[settings.monitor], scores[baseline_of(settings.monitor)]
        margin = f"bicubic interpolation in {settings.monitor}, with {ours:.4g} against {theirs:.4g}"
        beaten_by = [margin] if ours > theirs else []
    elif "val/psnr" in scores:
        ours = scores["val/psnr"]
        beaten_by = [
            f"{baseline} by {scores[key] - ours:.2f} dB"
            for key, baseline in _BASELINES.items()
            if scores.get(key, ours) > ours
        ]
    else:
        return None
    return (
        f"On its validation images, this run loses to {', and to '.join(beaten_by)}." if beaten_by else None
    )
