"""Random numbers that are a function of the seed, the step and a sample's place in the batch.

There is no generator state to save, and any slice of a batch can be drawn alone.
"""

from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def draw(seed: int, step: int | Tensor, places: Tensor) -> Tensor:
    """63 random bits for each of the int64 `places`, on their device."""
    stream = _mix(_mix(places.new_full((), seed) + _GOLDEN) + step)
    return _shift_right(_mix(stream + (places + 1) * _GOLDEN), 1)


def _mix(bits: Tensor) -> Tensor:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014), on signed integers that wrap."""
    bits = (bits ^ _shift_right(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift_right(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Without the copies of the sign bit that `>>` brings in."""
    return (bits >> count) & (2 ** (64 - count) - 1)
