"""The hidden degradations of compare_recipes.py. They share no code with what is to learn them."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

SCALE, SIDE = 4, 28
Y, X = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2


class Camera(NamedTuple):
    label: str
    kernel: NDArray[np.float64]
    noise: float = 0.0
    """The standard deviation in each colour channel, in 8-bit levels."""


_SLANTED = np.exp(-((X + Y) ** 2 / 3.0**2 + (X - Y) ** 2 / 1.4**2) / 4)
_RING = 1 / (1 + np.exp(4 * (np.hypot(X, Y) - 5)))
_SHAKE = sum(np.exp(-((X - t) ** 2 + (Y + 0.1 * t**2 - 1) ** 2) / 2.4) for t in np.linspace(-5, 5, 21))

CAMERAS = {
    "slanted": Camera("Slanted", _SLANTED),
    "noisy": Camera("Slanted, with noise", _SLANTED, noise=5),
    "disc": Camera("Defocus disc", _RING),
    "shake": Camera("Curved shake, with noise", np.asarray(_SHAKE), noise=2),
}


def photograph(hr_dir: Path, lr_dir: Path, name: str) -> None:
    camera, partial = CAMERAS[name], lr_dir.with_name(f"{lr_dir.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    margin = (SIDE - SCALE) // 2
    for path in hr_dir.iterdir():
        hr = np.asarray(Image.open(path).convert("RGB"), np.float64)
        hr = hr[: hr.shape[0] // SCALE * SCALE, : hr.shape[1] // SCALE * SCALE]
        padded = np.pad(hr, [(margin, margin), (margin, margin), (0, 0)], "reflect")
        windows = sliding_window_view(padded, (SIDE, SIDE), (0, 1))[::SCALE, ::SCALE]
        lr = np.einsum("yxcij,ij->yxc", windows, camera.kernel / camera.kernel.sum())
        lr += np.random.default_rng(zlib.crc32(path.stem.encode())).normal(0, camera.noise, lr.shape)
        Image.fromarray(lr.round().clip(0, 255).astype(np.uint8)).save(partial / f"{path.stem}.png")
    partial.rename(lr_dir)
