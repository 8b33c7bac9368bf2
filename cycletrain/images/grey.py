"""Telling whether a network has coloured a grey picture, or has only left faint coloured specks in it."""

from typing import cast

import numpy as np

from cycletrain.images.arrays import Pixels, peak
from cycletrain.images.pixels import LUMA_WEIGHTS
from cycletrain.images.resize import round_like

_BLOCK = 16
_FAINT = 2 / 255
_WEIGHTS = np.array(LUMA_WEIGHTS) / sum(LUMA_WEIGHTS)


def grey_unless_coloured(samples: Pixels) -> Pixels:
    """Return RGB or RGBA samples as grey, unless some block's mean colour is over two levels from grey."""
    greys, starts = [], np.arange(0, samples.shape[1], _BLOCK)
    widths = np.diff(starts, append=samples.shape[1])[:, None]
    for band in np.split(samples, range(_BLOCK, len(samples), _BLOCK)):
        grey = (band[..., :3] @ _WEIGHTS)[..., None]
        tints = np.add.reduceat((band[..., :3] - grey).sum(0), starts) / (widths * len(band))
        # A sliver at the edge has too few pixels to average its specks away, so it counts for less.
        shares = widths * len(band) / (min(_BLOCK, len(samples)) * widths[0])
        if np.abs(tints * shares).max() > _FAINT * peak(samples):
            return samples
        greys.append(np.dstack([round_like(samples, grey), band[..., 3:]]))
    return cast(Pixels, np.concatenate(greys))
