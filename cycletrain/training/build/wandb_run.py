"""Which wandb run to log to: by the config's keys, else a resumed run's record, else wandb's variables."""

import logging
import os
import secrets
from pathlib import Path

import wandb

from cycletrain.config.compose import Request
from cycletrain.config.settings import Settings
from cycletrain.errors import Refusal
from cycletrain.runs.checkpoint import RECORD_KEY
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.wandb_record import WandbRecord, read_wandb_record
from cycletrain.training.build.destination import Destination, Member
from cycletrain.training.build.start import Start

logger = logging.getLogger(__name__)


def require_the_agents_project(settings: Settings) -> None:
    for key in ("project", "entity") if _variable("SWEEP_ID") and not settings.resume else ():
        ours, theirs = getattr(settings.wandb, key), _variable(key.upper())
        if ours and theirs and ours != theirs:
            raise Refusal(f"wandb.{key} is {ours}, but the agent's sweep is in {theirs}. Drop the key.")


def plan_run(request: Request, settings: Settings, start: Start, destination: Destination) -> WandbRecord:
    """`settings.run_dir` is the claimed folder."""
    resumed, member = start.settings.resume, destination.member
    folder, keys = RunFolder(Path(settings.run_dir)), settings.wandb
    earlier = read_wandb_record(folder) if destination.in_place else None
    if earlier is None and destination.in_place and start.checkpoint:
        earlier = _new_run(folder, member).model_copy(update={"id": start.checkpoint[RECORD_KEY]["wandb_id"]})
    record = earlier or _new_run(folder, member)
    if earlier and not member and _variable("RUN_ID") not in (None, earlier.id):
        logger.warning("WANDB_RUN_ID has no effect, because this run continues as %s.", earlier.id)
    if resumed and not member:  # The request has only the default choices.
        source = read_wandb_record(RunFolder(Path(resumed)))
        choices = source.choices if source else {}
    else:
        inherited = ("generator", "degenerator") if settings.init_from else ()
        choices = {
            group: name
            for group, name in request.choices.items()
            if group not in inherited or group in request.chosen
        }
    named = {
        key: value
        for key in ("name", "project", "entity", "group", "tags", "notes")
        if (value := getattr(keys, key))
        and (not earlier or request.chose(f"wandb.{key}") or not getattr(earlier, key))
    }
    if member and keys.name and "name" in named and not member.names_itself:
        named["name"] = f"{keys.name}/{member.name}"
    if where := _variable("DIR"):
        named["dir"] = str(Path(where).expanduser().absolute())
    record = record.model_copy(update=named | {"choices": choices})
    if settings.bug:
        record.tags = list(dict.fromkeys([*record.tags, "bug", f"bug:{settings.bug}"]))
    return record


def _new_run(folder: RunFolder, member: Member | None) -> WandbRecord:
    run_id, name = _variable("RUN_ID"), _variable("NAME")
    # The variables then describe the caller's own run.
    is_taken = wandb.run is not None and wandb.run.id == run_id
    if member:
        run_id, name = run_id and f"{run_id}-{member.id}", f"{name}/{member.name}" if name else member.name
    return WandbRecord(
        id=run_id if run_id and not is_taken else secrets.token_hex(4),
        name=name or folder.path.name,
        entity=_variable("ENTITY"),
        group=_variable("RUN_GROUP") or (member.group if member else None),
        tags=[tag for tag in (_variable("TAGS") or "").split(",") if tag],
        notes=_variable("NOTES"),
        sweep_id=None if is_taken else _variable("SWEEP_ID"),
    )


def _variable(name: str) -> str | None:
    """wandb reads them only once in a process, and lets any argument overrule them."""
    return os.environ.get(f"WANDB_{name}") or None
