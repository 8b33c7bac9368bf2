"""From what a user gives as MODEL to a network that is ready to run."""

import os
from dataclasses import replace
from numbers import Real
from pathlib import Path

from torch import nn

from cycletrain.engine.device import best_device
from cycletrain.errors import Refusal
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.weights import SavedNetwork, read_model
from cycletrain.scales import SCALES, SCALES_IN_WORDS


class OpenedModel:
    """A run folder, a weights file, a checkpoint, or "bicubic", which has no networks and needs `scale`."""

    def __init__(self, model: str | os.PathLike[str], scale: int | None, *, trust: bool) -> None:
        self._name, self._trust = os.fspath(model), trust
        self.saved: dict[str, SavedNetwork] = {}
        if model == "bicubic":
            if scale not in SCALES:
                raise Refusal(f"bicubic needs --scale: {SCALES_IN_WORDS}.")
        else:
            self.saved = read_model(Path(model), trust=trust)
            first = next(iter(self.saved.values()))
            if scale not in (None, first.scale):
                raise Refusal(f"--scale is {scale}, but {first.path} was trained for scale {first.scale}.")
            scale = first.scale
        assert scale is not None
        self.scale = scale
        self.files = [each.path for each in self.saved.values()]

    def blend(self, share: float | None, other: str | os.PathLike[str] | None) -> None:
        """Interpolate the generator's weights, as ESRGAN does (Wang et al. 2018). 0 gives `other`'s."""
        if share is None:
            if other is not None:
                raise Refusal("--blend-with needs --blend, to say how much of MODEL to keep.")
            return
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1:
            raise Refusal(f"--blend is {share!r}, but must be a number from 0 to 1.")
        if not self.saved or other == "bicubic":
            raise Refusal("bicubic has no weights to blend.")
        ours = self.choose("generator")
        theirs = OpenedModel(other or _initial(ours), None, trust=self._trust).choose("generator")
        reason = theirs.mismatch(ours.rebuild(trust=self._trust))
        if (theirs.scale, theirs.color) != (ours.scale, ours.color):
            reason = f"it is x{theirs.scale} {theirs.color}, not x{ours.scale} {ours.color}"
        if reason:
            raise Refusal(f"{theirs.path} cannot be blended with {ours.path}: {reason}.")
        state = {
            key: theirs.state[key].to(value).lerp(value, float(share)) if value.is_floating_point() else value
            for key, value in ours.state.items()
        }
        self.saved["generator"] = replace(ours, state=state)
        self.files.append(theirs.path)

    def choose(self, *names: str) -> SavedNetwork:
        """The first of these that it holds."""
        for name in names:
            if name in self.saved:
                return self.saved[name]
        raise Refusal(
            f"{self._name} holds a {' and a '.join(self.saved)}, but no {' or '.join(names)}. "
            f"Name {names[0]}.safetensors, or the folder of a run that trained one."
        )

    def network(self, name: str) -> nn.Module:
        return self.choose(name).rebuild(trust=self._trust).to(best_device())


def _initial(generator: SavedNetwork) -> Path:
    folder = generator.path.resolve().parent
    if folder == RunFolder(folder.parent).best.path:
        folder = folder.parent
    elif folder.parent == RunFolder(folder.parent.parent).snapshots:
        folder = folder.parent.parent
    path = RunFolder(folder).initial.weights("generator")
    if not path.exists():
        raise Refusal(
            f"--blend needs a second model, and there is no {path}, which a run with init_from keeps. "
            "Name the smooth model with --blend-with."
        )
    return path
