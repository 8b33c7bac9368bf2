"""Cameras made with scipy and Pillow, which share no code with what measures them."""

import io

import numpy as np
import scipy.ndimage
from PIL import Image

from cycletrain.data.source import Source
from tests.support import photo, save_image

NAMES = ("astronaut", "camera", "chelsea", "coffee")


def scene(name, side=240):
    return np.atleast_3d(photo(name))[30 : 30 + side, 120 : 120 + side, :1]


def gaussian(scale, along=0.7, across=0.4):
    """Slanted, with sigmas in LR pixels."""
    y, x = (np.mgrid[: 7 * scale, : 7 * scale] - (7 * scale - 1) / 2) / scale
    kernel = np.exp(-((x + y) ** 2 / along**2 + (x - y) ** 2 / across**2) / 4)
    return kernel / kernel.sum()


def sharpened(scale):
    return 1.8 * gaussian(scale, 0.6, 0.6) - 0.8 * gaussian(scale, 0.95, 0.95)


def shoot(hr, kernel, scale, shift=(0, 0), gain=1, offset=0, sigma=0, seed=0):
    """The scene moves `shift` HR pixels down and across. `sigma` may be a function of the level."""
    blurred = scipy.ndimage.correlate(hr[..., 0].astype(float), kernel, mode="mirror")
    first = scale // 2
    lr = (
        gain * scipy.ndimage.shift(blurred, shift, order=5, mode="mirror")[first::scale, first::scale]
        + offset
    )
    lr += np.random.default_rng(seed).normal(0, sigma(lr) if callable(sigma) else sigma, lr.shape)
    return lr.round().clip(0, 255).astype(np.uint8)[..., None]


def compress(pixels, quality):
    Image.fromarray(pixels.squeeze()).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.atleast_3d(np.array(Image.open(buffer)))


def pairs(kernel, scale, names=NAMES, **options):
    """An option that is a list has a value for each pair."""
    found = []
    for place, name in enumerate(names):
        own = {key: value[place] if isinstance(value, list) else value for key, value in options.items()}
        found.append(Source.holding(name, scene(name), shoot(scene(name), kernel, scale, seed=place, **own)))
    return found


def save(folder, sources):
    for source in sources:
        for side, pixels in zip(("hr", "lr"), source.load(), strict=True):
            save_image(folder / side / f"{source.name}.png", pixels)
    return folder / "hr", folder / "lr"


def response(kernel, scale):
    """Up to the LR's highest frequency. Beyond that, pictures say little of a kernel."""
    inside = np.abs(np.fft.fftfreq(16 * scale)) <= 0.5 / scale
    return np.fft.fft2(np.asarray(kernel), (16 * scale,) * 2)[inside][:, inside]
