"""Weighing what a few pairs say against the estimate that needs no pairs.

The photos of a real camera differ in focus, registration and contrast. So two pairs can be fitted exactly and
still misrepresent the camera, and a generator that believes them does worse than one that has no pairs.
"""

from statistics import fmean

import torch

from cycletrain.calibration.record import USUAL_CONTRAST, Calibration
from cycletrain.images.kernels import response, warped

# A pair agrees with the other estimate if they differ by no more than this share of any frequency's contrast.
# More pairs are believed further.
_LEEWAY_PER_PAIR = 0.05
# However far the two disagree, the unpaired kernel counts as only this many pairs: it rests on as few photos.
_WORTH_IN_PAIRS = 2
_ENOUGH_PAIRS = 10
# In cycles per LR pixel.
_FREQUENCIES = torch.linspace(0.05, 0.5, 10, dtype=torch.float64)


def is_thin_evidence(paired: Calibration) -> bool:
    """Whether the pairs are few and the camera irregular. One that is exactly a kernel shows in one pair."""
    return paired.irregularity > 0 and 0 < len(paired.matching_pairs) < _ENOUGH_PAIRS


def reconciled(paired: Calibration, unpaired: Calibration) -> Calibration:
    """The unpaired kernel, moved towards that of the pairs: all the way if the two nearly agree."""
    frequencies = _FREQUENCIES / paired.scale
    in_blur = (response(paired.taps, frequencies) - response(unpaired.taps, frequencies)).abs().max()
    in_contrast = fmean(pair.gain for pair in paired.matching_pairs) - 1 - USUAL_CONTRAST
    count = len(paired.matching_pairs)
    leeway = _LEEWAY_PER_PAIR * count
    excess = 1 - leeway / max(leeway, float(in_blur), abs(in_contrast))
    agreement = 1 - paired.irregularity * excess
    # Only pairs show a shift, so theirs stands.
    shift = torch.tensor([paired.shift_y, paired.shift_x], dtype=torch.float64)
    weight = max(agreement, count / (count + _WORTH_IN_PAIRS))
    kernel = torch.lerp(warped(unpaired.taps, -shift), paired.taps, weight)
    return paired.model_copy(update={"kernel": kernel.tolist(), "agreement": agreement})
