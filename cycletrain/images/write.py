"""The one place where pictures are encoded."""

import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from cycletrain.errors import Refusal
from cycletrain.images.arrays import Picture
from cycletrain.images.colour_space import changes_the_look

_BY_PILLOW = {".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
WRITTEN_SUFFIXES = (".png", ".tif", ".tiff", *_BY_PILLOW)

_PNG_HEADER_END = 33
_SOFTWARE = "cycletrain"
_SIGNATURE = b"Software\0" + _SOFTWARE.encode()
# A BMP has no tags, but four bytes that are left to the program that writes it.
_BMP_RESERVED, _BMP_SIGNATURE = slice(6, 10), b"cytr"


def encode(picture: Picture, path: Path) -> bytes:
    """In the format that the suffix names, and signed, so that a later command knows it for a result."""
    require_room(picture, path)
    suffix = path.suffix.lower()
    if suffix == ".png":
        return _png(picture)
    buffer, samples = io.BytesIO(), picture.samples
    grey = samples.shape[2] < 3
    plain = samples[..., 0] if samples.shape[2] == 1 else samples
    try:
        if suffix in _BY_PILLOW:
            options = {"quality": 95, "subsampling": 0, "lossless": True, "icc_profile": picture.icc_profile}
            exif = Image.Exif()
            exif[ExifTags.Base.Software] = _SOFTWARE
            Image.fromarray(plain).save(buffer, _BY_PILLOW[suffix], exif=exif, **options)
            if suffix == ".bmp":
                buffer.getbuffer()[_BMP_RESERVED] = _BMP_SIGNATURE
        else:
            import tifffile

            tifffile.imwrite(
                buffer,
                plain,
                photometric="minisblack" if grey else "rgb",
                extrasamples=() if samples.shape[2] % 2 else ("unassalpha",),
                iccprofile=picture.icc_profile,
                compression="zlib",
                software=_SOFTWARE,
            )
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be encoded ({error}). Name a .png file.") from error
    return buffer.getvalue()


def require_room(picture: Picture, path: Path) -> None:
    """Refuse a format that would drop part of the picture."""
    kind, chunks = _BY_PILLOW.get(path.suffix.lower()), picture.colour_chunks
    if path.suffix.lower() != ".png" and changes_the_look(chunks, has_profile=bool(picture.icc_profile)):
        names = ", ".join(name.decode() for name in chunks)
        raise Refusal(f"{path} would lose the input's colour space ({names}). Name a .png file.")
    dropped = {
        "16 bits": kind is not None and picture.samples.dtype != np.uint8,
        "alpha": kind in ("JPEG", "BMP") and picture.samples.shape[2] % 2 == 0,
        "colour profile": kind == "BMP" and picture.icc_profile is not None,
    }
    if lost := [name for name, is_lost in dropped.items() if is_lost]:
        raise Refusal(f"{path} would lose the input's {' and '.join(lost)}. Name a .png or .tif file.")


def is_signed(path: Path) -> bool:
    """Whether the file is a picture as `encode` made it. An editor that saves it again signs it otherwise."""
    with path.open("rb") as file:
        start = file.read(_PNG_HEADER_END + 8 + len(_SIGNATURE))
    if start.startswith((b"\x89PNG", b"BM")):
        return start.endswith(_SIGNATURE) or start[_BMP_RESERVED] == _BMP_SIGNATURE
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=("JPEG", "WEBP", "TIFF")) as image,
        ):
            return image.getexif().get(ExifTags.Base.Software) == _SOFTWARE
    except Exception:  # Decoders raise all kinds of errors for other files.
        return False


def _png(picture: Picture) -> bytes:
    """Pillow cannot write 16-bit colour, and imagecodecs cannot write a profile."""
    import imagecodecs

    content = memoryview(imagecodecs.png_encode(np.ascontiguousarray(picture.samples), level=3))
    chunks = _chunk(b"tEXt", _SIGNATURE)
    chunks += b"".join(_chunk(kind, data) for kind, data in picture.colour_chunks.items())
    if picture.icc_profile:
        chunks += _chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile))
    return b"".join([content[:_PNG_HEADER_END], chunks, content[_PNG_HEADER_END:]])


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
