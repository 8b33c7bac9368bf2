"""A network's output for an image that is to be scored. That of a large one is made in tiles, at 8 bits."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import network_output
from cycletrain.evaluation.reach import plan_tiles
from cycletrain.evaluation.tiles import ALIGNMENT, Tiling, in_tiles
from cycletrain.images.arrays import ImagePair, Pixels
from cycletrain.images.pixels import CHANNELS, Color, as_floats, round_to_8_bits, to_pixels, to_tensor
from cycletrain.images.resize import bicubic_up

# In HR pixels. The largest of DIV2K is taken whole.
_MOST_WHOLE = 2048**2
_TILE = 768


class _NotFinite(Exception):
    pass


def upscale(generator: nn.Module, pair: ImagePair, color: Color) -> Tensor:
    output = enlarged(generator, pair.lr, color, len(pair.hr) // len(pair.lr))
    if output.shape[-2:] != pair.size:
        raise Refusal(
            f"The generator turned the LR of {pair.name} into {output.shape[-1]}x{output.shape[-2]} pixels, "
            f"but its HR is {pair.hr.shape[1]}x{pair.hr.shape[0]}."
        )
    return output


def enlarged(generator: nn.Module, lr: Pixels | Tensor, color: Color, scale: int) -> Tensor:
    """A tensor must hold 8-bit values."""
    return _through(generator, lr, color, scale, (1, scale))


def degraded(degenerator: nn.Module, hr: Pixels, color: Color, scale: int) -> Tensor:
    """Rounded to 8 bits."""
    return round_to_8_bits(_through(degenerator, hr, color, scale, (scale, 1)))


def bicubic_output(lr: Pixels, scale: int) -> Tensor:
    if lr.shape[0] * lr.shape[1] * scale**2 <= _MOST_WHOLE:
        return to_tensor(bicubic_up(lr, scale), "rgb")
    tiling = _smaller(plan_tiles(None, 3, scale, 1), scale)
    return _tiled(lambda window: bicubic_up(window, scale), lr, (1, scale), tiling).expand(-1, 3, -1, -1)


def _through(
    network: nn.Module, image: Pixels | Tensor, color: Color, scale: int, units: tuple[int, int]
) -> Tensor:
    height, width = image.shape[-2:] if isinstance(image, Tensor) else image.shape[:2]
    if height * width * (scale // units[0]) ** 2 <= _MOST_WHOLE:
        return network_output(network, image, color)
    tiling = plan_tiles(network, CHANNELS[color], scale, units[0])
    if tiling.blend:  # It may look anywhere, so tiles would change its score.
        return network_output(network, image, color)
    is_output = isinstance(image, Tensor)

    def resize(window: Pixels) -> Pixels:
        given = as_floats(torch.from_numpy(window).permute(2, 0, 1)[None]) if is_output else window
        output = network_output(network, given, color)
        if not output.isfinite().all():
            raise _NotFinite
        return to_pixels(output)

    try:
        return _tiled(
            resize, to_pixels(image) if isinstance(image, Tensor) else image, units, _smaller(tiling, scale)
        )
    except _NotFinite:
        sides = (side // units[0] * units[1] for side in (height, width))
        return torch.tensor(torch.nan).expand(1, CHANNELS[color], *sides)


def _smaller(tiling: Tiling, scale: int) -> Tiling:
    return replace(tiling, side=min(tiling.side, _TILE // scale // ALIGNMENT * ALIGNMENT))


def _tiled(
    resize: Callable[[Pixels], Pixels], image: Pixels, units: tuple[int, int], tiling: Tiling
) -> Tensor:
    return torch.from_numpy(in_tiles(lambda window, _: resize(window), image, units, tiling)).permute(
        2, 0, 1
    )[None]
