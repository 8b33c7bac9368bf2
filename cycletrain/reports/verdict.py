"""What must be said beside a run's scores."""

from collections.abc import Mapping

MADE_LR = (
    "These scores are on LR that the run's own degenerator made. They show the generator's progress, and say "
    "nothing of real photos. For that, set data.val_hr and data.val_lr."
)
_BASELINES = {"val/bicubic_psnr": "bicubic interpolation", "val/linear_psnr": "a 9 x 9 linear filter"}


def defeat(scores: Mapping[str, float], real: bool) -> str | None:
    """The baselines that a run with real pairs has lost to."""
    ours = scores.get("val/psnr")
    if ours is None or not real:
        return None
    beaten_by = [
        f"{name} by {scores[key] - ours:.2f} dB"
        for key, name in _BASELINES.items()
        if scores.get(key, ours) > ours
    ]
    return (
        f"On the real validation pairs, this run loses to {', and to '.join(beaten_by)}."
        if beaten_by
        else None
    )
