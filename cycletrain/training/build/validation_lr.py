"""Making sure that validation scores the task that is being trained."""

import logging
from collections.abc import Iterable

import numpy as np

from cycletrain.errors import Refusal
from cycletrain.images.arrays import ImagePair, peak
from cycletrain.images.resize import bicubic_down
from cycletrain.runs.checkpoint import RECORD_KEY
from cycletrain.training.build.start import Start

logger = logging.getLogger(__name__)

PAIRS_TO_CHECK = 8
# In 8-bit levels. Antialiased bicubic resizers differ by their rounding, and at the border.
_TOLERANCE, _BORDER = 0.6, 2


def require_validation_lr(start: Start, training_pairs: Iterable[ImagePair]) -> None:
    """Refuse `data.val_hr` without `data.val_lr`, unless the supplied training LR is bicubic too.

    Validation LR would be made by bicubic, and `best/` would be chosen for another task than the user's.
    """
    data, scale = start.settings.data, start.settings.scale
    if not data.val_hr or data.val_lr:
        return
    if scale == 1 and start.checkpoint is None:
        raise Refusal(
            "At scale=1 the inputs for data.val_hr cannot be made from it. Name them with data.val_lr."
        )
    other = next((pair for pair in training_pairs if not _is_bicubic(pair, scale)), None)
    if other is None:
        return
    problem = (
        f"data.val_hr has no data.val_lr, so validation would score bicubic LR. But the training LR of "
        f"{other.name} is not bicubic, so that is another task. Name the partners with data.val_lr"
    )
    if start.checkpoint is None:
        raise Refusal(f"{problem}, or drop data.val_hr to hold out some training pairs.")
    if start.checkpoint[RECORD_KEY]["config"]["data"]["val_lr"]:
        raise Refusal(f"{problem}.")
    logger.warning("%s. The run goes on as it was started.", problem)


def _is_bicubic(pair: ImagePair, scale: int) -> bool:
    errors = 255 * (pair.lr / peak(pair.lr) - bicubic_down(pair.hr, scale) / peak(pair.hr))
    inside = errors[_BORDER:-_BORDER, _BORDER:-_BORDER]
    return bool(np.sqrt(np.square(inside if inside.size else errors).mean()) <= _TOLERANCE)
