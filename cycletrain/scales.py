"""The scales that can be trained."""

from typing import Literal, get_args

Scale = Literal[1, 2, 3, 4, 8]
SCALES: tuple[int, ...] = get_args(Scale)
SCALES_IN_WORDS = f"{', '.join(map(str, SCALES[:-1]))} or {SCALES[-1]}"
