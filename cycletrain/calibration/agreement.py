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
# As to the blur's width, the unpaired estimate counts as only this many pairs: it rests on as few photos.
_WORTH_IN_PAIRS = 2
_ENOUGH_PAIRS = 10


def is_thin_evidence(paired: Calibration) -> bool:
    """Whether the pairs are few and the camera irregular. One that is exactly a kernel shows in one pair."""
    return paired.irregularity > 0 and 0 < len(paired.matching_pairs) < _ENOUGH_PAIRS


def reconciled(paired: Calibration, unpaired: Calibration) -> Calibration:
    """The unpaired kernel, moved towards that of the pairs: all the way if the two nearly agree.

    Its width always moves part of the way. Its shape and its shift move only as far as the two agree.
    """
    # Up to one cycle per LR pixel, which is more than lenses pass.
    frequencies = torch.linspace(0, min(1 / paired.scale, 0.5), 21, dtype=torch.float64)
    of_pairs, of_edges = (response(found.taps, frequencies) for found in (paired, unpaired))
    in_blur = float((of_pairs - of_edges).abs().max())
    in_contrast = fmean(pair.gain for pair in paired.matching_pairs) - 1 - USUAL_CONTRAST
    count = len(paired.matching_pairs)
    leeway = _LEEWAY_PER_PAIR * count
    agreement = 1 - paired.irregularity * (1 - leeway / max(leeway, in_blur, abs(in_contrast)))
    if agreement == 1:
        return paired

    shift = torch.tensor([paired.shift_y, paired.shift_x], dtype=torch.float64)
    widening = (of_edges.sum() / of_pairs.sum()) ** (count / (count + _WORTH_IN_PAIRS))
    centred = torch.lerp(warped(unpaired.taps, 0 * shift, widening), warped(paired.taps, shift), agreement)
    down, across = (agreement * shift).tolist()
    kernel = warped(centred, -agreement * shift).tolist()
    return paired.model_copy(
        update={"kernel": kernel, "shift_y": down, "shift_x": across, "agreement": agreement}
    )
