"""`wandb.json`: the wandb run that a run folder logs to, as wandb gave it."""

from pydantic import BaseModel, ValidationError

from cycletrain.files import replacing
from cycletrain.runs.folder import RunFolder


class WandbRecord(BaseModel):
    id: str
    name: str | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: list[str] = []
    notes: str | None = None
    sweep_id: str | None = None
    dir: str | None = None
    """None: the run folder, wherever that has been moved."""
    choices: dict[str, str] = {}
    finished_at: int | None = -1
    """The last step that wandb is known to have written. None for a run that kept no such record."""

    def write(self, folder: RunFolder) -> None:
        with replacing(folder.wandb_record) as file:
            file.write(self.model_dump_json(indent=2).encode() + b"\n")


def read_wandb_record(folder: RunFolder) -> WandbRecord | None:
    """A run without the file has its id in the names of wandb's own folders."""
    try:
        return WandbRecord.model_validate_json(folder.wandb_record.read_bytes())
    except (OSError, ValidationError):
        started = sorted(folder.path.glob("wandb/*run-*-*"))
    if not started:
        return None
    sweep = folder.path.parent.name if (folder.path.parent / "multirun.yaml").exists() else None
    name = f"{sweep}/{folder.path.name}" if sweep else folder.path.name
    run_id = started[0].name.partition("run-")[2].partition("-")[2]
    return WandbRecord(id=run_id, name=name, group=sweep, finished_at=None)
