"""The one place where image files are decoded."""

import io
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cycletrain.errors import Refusal
from cycletrain.images.pixels import Pixels

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"})
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")

# EXIF orientation: whether to swap the axes, and then which of them to reverse.
_UPRIGHT: dict[int, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}

# Pillow warns from 89 megapixels, which real cameras reach. Its refusal at twice that size still holds.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(path: Path) -> Pixels:
    """The upright image at its own depth, as RGB or grey. Alpha is dropped."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from error
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return _decode(image, content)
    except UnidentifiedImageError as error:
        raise Refusal(f"{path} cannot be read: it is not a PNG, JPEG, WebP, TIFF or BMP image.") from error
    except Exception as error:  # Decoders raise all kinds of errors for damaged files.
        raise Refusal(f"{path} cannot be read: {error}.") from error


def _decode(image: Image.Image, content: bytes) -> Pixels:
    if image.mode in ("F", "I"):
        raise ValueError("its samples are floating-point, signed or 32-bit; save it with 8 or 16 bits")
    if _has_deep_channels(image, content):
        return _decode_deep(image, content)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.mode == "P":
        image = image.convert("RGBA")
    grey = image.mode in ("1", "L", "LA")
    return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))


def _has_deep_channels(image: Image.Image, content: bytes) -> bool:
    """Whether the file has several 16-bit channels, which Pillow would silently cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if image.format == "PNG":
        return content[24] == 16  # The bit depth, in the header chunk that every PNG starts with.
    return image.format == "TIFF" and 16 in np.ravel(image.getexif().get(ExifTags.Base.BitsPerSample, 8))


def _decode_deep(image: Image.Image, content: bytes) -> Pixels:
    import imagecodecs

    tags = image.getexif()
    samples: NDArray[np.uint16]
    if image.format == "PNG":
        samples = imagecodecs.png_decode(content)
    else:
        samples = imagecodecs.tiff_decode(content, index=0)
        if tags.get(ExifTags.Base.PlanarConfiguration) == 2:
            samples = samples.transpose(1, 2, 0)
    samples = samples[..., : 3 if samples.shape[2] >= 3 else 1]
    swap, reverse = _UPRIGHT.get(tags.get(ExifTags.Base.Orientation, 1), (False, ()))
    return np.flip(samples.swapaxes(0, 1) if swap else samples, reverse)
