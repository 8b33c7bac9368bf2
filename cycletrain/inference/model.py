"""A trained model, as something to run on images."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cycletrain.errors import Refusal, require_counts
from cycletrain.evaluation.resizer import Resizer
from cycletrain.images.resize import bicubic_to
from cycletrain.inference.convert import convert_files
from cycletrain.inference.opening import OpenedModel
from cycletrain.inference.size import OutputSize

Location: TypeAlias = str | os.PathLike[str]


class Model:
    """`model` is a run folder, a weights file, or "bicubic", which needs `scale`.

    Images are uint8 or uint16 arrays: H x W, or H x W x C for grey, grey with alpha, RGB or RGBA. The result
    has the same type and channels, except that a grey image becomes RGB if the model colours it.
    """

    def __init__(
        self,
        model: Location,
        *,
        scale: int | None = None,
        trust: bool = False,
        blend: float | None = None,
        blend_with: Location | None = None,
    ) -> None:
        """`blend` mixes the generator's weights: 1 is `model`, and 0 is `blend_with`, or by default the
        generator that its run began with."""
        self._model = OpenedModel(model, scale, trust=trust)
        self._model.blend(blend, blend_with)
        self.scale = self._model.scale

    def upscale(
        self,
        image: NDArray[Any],
        *,
        tile: int | None = None,
        outscale: float | None = None,
        width: int | None = None,
        height: int | None = None,
    ) -> NDArray[Any]:
        """`tile` is in input pixels. By default it suits the network, and 0 takes the whole image at once.

        With `outscale`, or `width` or `height` in pixels, the model's result is then resized by bicubic.
        """
        return _on_array(self._generator, image, OutputSize(outscale, width, height), tile=_checked(tile))

    def downscale(self, image: NDArray[Any], *, noise: bool = True, seed: int = 0) -> NDArray[Any]:
        """Through the degenerator, with the noise that the run learned, if it learned any."""
        resizer = self._camera if noise else self._degenerator
        return _on_array(resizer, image, None, seed=_count("seed", seed) % 2**32)

    def upscale_files(
        self,
        source: Location,
        target: Location,
        *,
        tile: int | None = None,
        outscale: float | None = None,
        width: int | None = None,
        height: int | None = None,
        overwrite: bool = False,
    ) -> list[str]:
        """As the `upscale` command. It returns what went wrong with single files of a folder."""
        resizer, tile, size = self._generator, _checked(tile), OutputSize(outscale, width, height)
        return convert_files(resizer, Path(source), Path(target), tile, size, overwrite=overwrite)

    def downscale_files(
        self, source: Location, target: Location, *, noise: bool = True, overwrite: bool = False
    ) -> list[str]:
        """As the `downscale` command. It returns what went wrong with single files of a folder."""
        resizer = self._camera if noise else self._degenerator
        return convert_files(resizer, Path(source), Path(target), None, None, overwrite=overwrite)

    @cached_property
    def _generator(self) -> Resizer:
        return self._resizer("generator")

    @cached_property
    def _degenerator(self) -> Resizer:
        return self._resizer("degenerator")

    @cached_property
    def _camera(self) -> Resizer:
        model = self._model
        return replace(self._degenerator, noise=model.network("noise") if "noise" in model.saved else None)

    def _resizer(self, name: str) -> Resizer:
        model = self._model
        if not model.saved:
            return Resizer(self.scale, name == "generator")
        return Resizer(self.scale, name == "generator", model.network(name), model.saved[name].color)


def _checked(tile: int | None) -> int | None:
    return None if tile is None else _count("tile", tile)


def _count(name: str, value: Any) -> int:
    value = int(value) if isinstance(value, np.integer) else value
    require_counts(0, **{name: value})
    return value


def _on_array(resizer: Resizer, image: NDArray[Any], size: OutputSize | None, **options: Any) -> NDArray[Any]:
    # As an array, a palette or CMYK image would pass for grey or RGBA.
    if isinstance(image, Image.Image) and image.mode not in ("L", "LA", "RGB", "RGBA", "I;16"):
        raise Refusal(f"The image is a Pillow image of mode {image.mode}. Convert it to RGB or RGBA first.")
    image = np.asarray(image)
    samples = image[..., None] if image.ndim == 2 else image
    if (
        image.dtype not in (np.uint8, np.uint16)
        or samples.ndim != 3
        or samples.shape[2] > 4
        or not image.size
    ):
        raise Refusal(
            f"The image is {image.dtype} of shape {image.shape}, but must be uint8 or uint16, and H x W or "
            "H x W x C with up to 4 channels."
        )
    try:
        sides = size.of(samples.shape[0], samples.shape[1], resizer.scale) if size else None
        result = resizer(samples, **options)
    except Refusal as refusal:
        raise Refusal(f"The image cannot be resized: {refusal}") from refusal
    result = bicubic_to(result, *sides) if sides else result
    return result[..., 0] if image.ndim == 2 and result.shape[2] == 1 else result
