"""One training job, from its request to its finished folder."""

import logging
import os
import shlex
from contextlib import ExitStack, nullcontext
from pathlib import Path

from cycletrain.errors import Refusal
from cycletrain.recipes import Recipe
from cycletrain.runs.agenda import Agenda
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.compose import Request
from cycletrain.runs.dataset import Dataset
from cycletrain.runs.destination import Destination
from cycletrain.runs.formats import FORMAT_VERSION
from cycletrain.runs.hardware import Hardware
from cycletrain.runs.job import Job, explaining_memory, prepare, send
from cycletrain.runs.monitor import Monitor, describe_scores
from cycletrain.runs.ranks.cluster import Cluster
from cycletrain.runs.ranks.launch import spawned
from cycletrain.runs.settings import Settings
from cycletrain.runs.start import Start, find_start
from cycletrain.runs.targets import needs_trust
from cycletrain.runs.tracking import Mode, Tracker, choose_mode, run_id_for
from cycletrain.runs.trainer import fit
from cycletrain.runs.validation import Validator
from cycletrain.runs.weights import ROLES

logger = logging.getLogger(__name__)


def train(request: Request, sweep_folder: Path | None = None, launched: Cluster | None = None) -> float:
    """Returns the validation PSNR. Everything that can be refused is, before anything is written."""
    start = find_start(request if launched is None else _with_devices(request, launched))
    destination = Destination(request, start.settings, sweep_folder)
    wandb_mode = choose_mode(start.settings.wandb)
    devices = start.settings.devices
    forming = spawned(devices) if launched is None and devices > 1 else nullcontext(launched or Cluster())
    with forming as cluster, cluster.working(), explaining_memory(start.settings), ExitStack() as stack:
        send(cluster, start)
        job = prepare(start, cluster)
        with cluster.together():
            _warn_of_unused_settings(request, start.settings, job.recipe)
            monitor = _open_run(job, destination, wandb_mode, stack)
        agenda = Agenda(job, monitor)
        fit(job, agenda)
        # A complete run only has its results written again, in case a kill prevented that.
        if start.step == start.settings.steps:
            monitor.publish(start.step)

    settings = monitor.settings
    if agenda.signal:
        trust = ["trust=true"] if needs_trust(settings.model_dump()) else []
        command = shlex.join(["cycletrain", "train", f"resume={settings.run_dir}", *trust])
        logger.info("Stopped and saved at step %d. Continue with: %s", job.recipe.global_step, command)
        raise SystemExit(128 + agenda.signal)
    if skipped := int(job.recipe.skipped_steps):
        logger.info(
            "%d of %d steps were skipped, because a gradient was not finite.", skipped, settings.steps
        )
    print(f"{settings.run_dir}: {describe_scores(monitor.scores)}")
    return monitor.scores["val/psnr"]


def _open_run(job: Job, destination: Destination, wandb_mode: Mode, stack: ExitStack) -> Monitor:
    """Make the last checks, then take the folder and start the wandb run, both until `stack` closes."""
    start, dataset = job.start, job.dataset
    _require_same_images(start, dataset)
    validator = Validator(
        dataset.validation, start.settings.scale, start.settings.color, dataset.learned_validation
    )
    validator.rehearse(job.recipe.to(job.hardware.device).results())
    folder = stack.enter_context(destination.claimed(start, job.recipe))
    # Neither key is about the run itself, and trust must never come from a file.
    settings = start.settings.model_copy(update={"run_dir": str(folder.path), "resume": None, "trust": False})
    record = _record(start, settings, dataset, destination.in_place)
    folder.write_config(record["config"])
    _announce(job.recipe, settings, job.hardware, dataset, start.step)
    mode = "disabled" if start.step == settings.steps else wandb_mode
    tracker = stack.enter_context(Tracker(settings, mode, record["wandb_id"], destination.sweep))
    return Monitor(job, settings, validator, tracker, record)


def _with_devices(request: Request, launched: Cluster) -> Request:
    """A launcher has decided the number of processes already."""
    asked = request.value("devices")
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if asked not in (1, launched.size, per_machine):
        raise Refusal(
            f"devices is {asked}, but the launcher has started {launched.size} processes. Drop devices."
        )
    return request.choosing("devices", launched.size)


def _warn_of_unused_settings(request: Request, settings: Settings, recipe: Recipe) -> None:
    for role in ROLES:
        is_set = getattr(settings, role) is not None or getattr(settings.optim, role) is not None
        if is_set and role not in recipe.learners and any(map(request.chose, (role, f"optim.{role}"))):
            logger.warning("This recipe trains no %s, so the settings for one have no effect.", role)


def _require_same_images(start: Start, dataset: Dataset) -> None:
    if start.checkpoint and start.checkpoint[RECORD_KEY]["training_images"] != dataset.digest:
        raise Refusal(
            "The training images are not the ones this run was trained on. Either a training folder has "
            "other images now, or data.val_hr was added or removed, which changes those held out. "
            f"Undo that, or start a new run with init_from={start.settings.resume}."
        )


def _record(start: Start, settings: Settings, dataset: Dataset, in_place: bool) -> Record:
    earlier = start.checkpoint[RECORD_KEY] if start.checkpoint else {}
    return Record(
        format_version=FORMAT_VERSION,
        config=settings.model_dump(),
        training_images=dataset.digest,
        wandb_id=earlier["wandb_id"] if earlier and in_place else run_id_for(Path(settings.run_dir)),
        timed_steps=earlier.get("timed_steps", 0),
        timed_seconds=earlier.get("timed_seconds", 0.0),
    )


def _announce(recipe: Recipe, settings: Settings, hardware: Hardware, dataset: Dataset, step: int) -> None:
    sizes = ", ".join(
        f"{role} {type(network).__name__} ({sum(p.numel() for p in network.parameters()):,} parameters)"
        for role, network in recipe.results().items()
    )
    devices = f"{settings.devices} x " * (settings.devices > 1) + hardware.name
    task = f"x{settings.scale} {settings.color}, on {devices} in {hardware.precision}"
    logger.info("%s recipe, %s: %s", type(recipe).__name__, task, sizes)
    names = [pair.name for pair in dataset.validation]
    validation = ", ".join(names) if len(names) <= 5 else f"{len(names)} images"
    logger.info("Training on %s, validating on %s", dataset.description, validation)
    if step == settings.steps:
        logger.info("The run has already made its %d steps. Pass a larger steps to extend it.", step)
    elif step:
        logger.info("Resuming %s at step %d of %d", settings.run_dir, step, settings.steps)
    else:
        logger.info("Writing to %s", settings.run_dir)
