"""What `monitor` decides in a run: `best/`, and when `patience` is at an end."""

from collections.abc import Collection, Mapping

from cycletrain.config.monitor import DEFAULT_MONITOR, summary_key
from cycletrain.config.settings import Settings
from cycletrain.errors import Refusal, nearest
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.metrics_file import Row

# Scores on other validation images, which bicubic's gives away, do not count against these.
_BASELINE, _SAME = "val/bicubic_psnr", 1e-3


def needs_its_monitor(settings: Settings) -> bool:
    """A run with nothing to validate on may keep the default."""
    return settings.monitor != DEFAULT_MONITOR or settings.patience is not None


def require_monitor(settings: Settings, logged: Collection[str]) -> None:
    if needs_its_monitor(settings) and settings.monitor not in logged:
        advice = (
            f"The nearest is {nearest(settings.monitor, logged)}, among {', '.join(logged)}."
            if logged
            else "It validates on nothing: set data.val_hr."
        )
        raise Refusal(f"monitor is {settings.monitor}, which this run does not log. {advice}")


def competes(settings: Settings, step: int | None) -> bool:
    """Whether the weights of this step may be the best. Those that a GAN starts from are no GAN yet."""
    return step != 0 or not settings.is_gan


def beats_best(settings: Settings, folder: RunFolder, step: int, scores: Mapping[str, float]) -> bool:
    if settings.monitor not in scores or not competes(settings, step):
        return False
    best = folder.best.read_summary()
    if not best or not competes(settings, best.get("steps")):
        return True
    if abs(scores.get(_BASELINE, 0) - (best.get(summary_key(_BASELINE)) or 0)) > _SAME:
        return True
    return settings.judge.beats(scores[settings.monitor], best.get(summary_key(settings.monitor)))


class Patience:
    """It counts from the logged rows, so a resumed run stops where an unbroken one does."""

    def __init__(self, settings: Settings, rows: Mapping[int, Row]) -> None:
        self._settings = settings
        self._best: Row | None = None
        self._in_vain = 0
        for step, row in rows.items():
            self.see(step, row)

    @property
    def at_an_end(self) -> bool:
        return self._settings.patience is not None and self._in_vain >= self._settings.patience

    def see(self, step: int, row: Row) -> None:
        judge, best = self._settings.judge, self._best
        # A validation that only marks a stop would make the count depend on where the run was stopped.
        if (
            judge.name not in row
            or step % self._settings.validate_every
            or not competes(self._settings, step)
        ):
            return
        afresh = best is None or abs(row.get(_BASELINE, 0) - best.get(_BASELINE, 0)) > _SAME
        if best is None or afresh or judge.beats(row[judge.name], best[judge.name]):
            self._best, self._in_vain = row, 0
        else:
            self._in_vain += 1
