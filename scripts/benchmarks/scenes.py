"""How many overlaps between tiles are found by their pixels alone, and how many that are not there.

Each photo's first 320 pixels a side are cut into tiles, which get names that say nothing.
"""

import argparse
import tempfile
from itertools import combinations, product
from pathlib import Path

import numpy as np
from PIL import Image

from cycletrain.data.folders import find_dataset
from cycletrain.data.scenes import Scenes
from cycletrain.data.survey import survey

_SIDE = 320
# A tile's side, the step between tiles, and whether each is turned at random and saved as JPEG.
_CUTS = ((240, 75, True), (128, 64, False), (128, 64, True), (160, 120, False), (64, 32, False))


def measure(photos: list[Path], folder: Path, side: int, step: int, lossy: bool) -> str:
    places, random = list[tuple[int, int, int]](), np.random.default_rng(0)
    corners = range(0, _SIDE + 1 - side, step)
    for (number, path), top, left in product(enumerate(photos), corners, corners):
        tile = Image.open(path).convert("RGB").crop((left, top, left + side, top + side))
        tile = tile.transpose(Image.Transpose(int(random.integers(7)))) if lossy else tile
        tile.save(folder / f"{len(places):05}.{'jpg' if lossy else 'png'}", quality=85)
        places.append((number, top, left))
    tiles = find_dataset(folder, None, 1).sources
    scenes = Scenes(tiles, survey(tiles, [], folder))
    linked = [scenes.scene_of(tile, len(tiles)) or set() for tile in tiles]
    direct = [scenes.sharing_pixels_with(tile) for tile in tiles]
    overlaps = found = false = 0
    for (first, ours), (second, theirs) in combinations(enumerate(places), 2):
        if ours[0] != theirs[0]:
            false += tiles[second] in direct[first]
        elif max(abs(ours[1] - theirs[1]), abs(ours[2] - theirs[2])) < side:
            overlaps, found = overlaps + 1, found + (tiles[second] in linked[first])
    form = "turned, JPEG 85" if lossy else "PNG"
    return f"| {side} px, every {step}, {form} | {len(tiles)} | {found / overlaps:.1%} | {false} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", metavar="PHOTO", type=Path, nargs="+")
    chosen = parser.parse_args().photos
    print("| Tiles | Count | Overlapping pairs in one scene | False links |\n|---|--:|--:|--:|")
    for cut in _CUTS:
        with tempfile.TemporaryDirectory() as temporary:
            print(measure(chosen[: 10 if cut[0] < 100 else None], Path(temporary), *cut), flush=True)
