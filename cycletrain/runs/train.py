"""One training job, from its request to its finished folder."""

import logging
import secrets
import shlex
from pathlib import Path

from cycletrain.errors import Refusal
from cycletrain.recipes import Recipe
from cycletrain.recipes.stepper import Stepper
from cycletrain.runs.assemble import assemble_recipe
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.compose import Request
from cycletrain.runs.dataset import Dataset, load_dataset
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.formats import FORMAT_VERSION
from cycletrain.runs.hardware import Hardware
from cycletrain.runs.monitor import Monitor, describe_scores
from cycletrain.runs.settings import Settings
from cycletrain.runs.start import Start, find_start
from cycletrain.runs.targets import needs_trust
from cycletrain.runs.tracking import Tracker, choose_mode
from cycletrain.runs.trainer import fit
from cycletrain.runs.validation import Validator
from cycletrain.runs.weights import ROLES

logger = logging.getLogger(__name__)


def train(request: Request, sweep_folder: Path | None = None) -> float:
    """Returns the validation PSNR. Everything that can be refused is, before anything is written."""
    start = find_start(request)
    settings = start.settings
    folder = RunFolder(sweep_folder or Path(settings.run_dir))
    resumed = RunFolder(Path(settings.resume)) if settings.resume else None
    in_place = resumed is not None and resumed.path.resolve() == folder.path.resolve()
    named = in_place or sweep_folder is not None or request.chose("run_dir")
    if named and not in_place:
        folder.require_unused()

    hardware = Hardware(settings.precision, fast=settings.fast)
    wandb_mode = choose_mode(settings.wandb)
    recipe = assemble_recipe(settings, start.weights)
    for role in ROLES:
        if role not in recipe.learners and any(map(request.chose, (role, f"optim.{role}"))):
            logger.warning("This recipe trains no %s, so the settings for one have no effect.", role)
    dataset = load_dataset(settings, recipe, hardware.device)
    _require_same_images(start, dataset)
    validator = Validator(dataset.validation, settings.scale, settings.color, dataset.learned_validation)
    validator.rehearse(recipe.to(hardware.device).results())

    if not named:
        folder = folder.reserve_nearby()
    # Neither key is about the run itself, and trust must never come from a file.
    settings = settings.model_copy(update={"run_dir": str(folder.path), "resume": None, "trust": False})
    record = _record(start, settings, dataset, in_place)
    with folder.locked():
        if not in_place:
            folder.require_unused()  # Again: another process may have taken it while the images were read.
            if resumed is not None:
                folder.copy_from(resumed)
        folder.write_config(record["config"])
        _announce(recipe, settings, hardware, dataset, start.step)

        # A run that is already complete only has its results written again, in case a kill prevented that.
        complete = start.step == settings.steps
        group = sweep_folder.parent.name if sweep_folder else None
        tracker = Tracker(settings, "disabled" if complete else wandb_mode, record["wandb_id"], group)
        failed = True
        try:
            fast = hardware.fast_path(settings.steps, settings.compile)
            stepper = Stepper(recipe, dataset.batches, hardware.autocast, fast, settings.gradients_every)
            monitor = Monitor(recipe, stepper, settings, hardware, validator, tracker, record, start.step)
            checkpoint = folder.checkpoint if start.checkpoint else None
            fit(recipe, stepper, hardware, monitor, range(start.step, settings.steps), checkpoint)
            if complete:
                monitor.publish(start.step)
            failed = False
        finally:
            tracker.finish(failed=failed)
            if failed and resumed is None and recipe.global_step == 0:
                folder.discard()

    if monitor.interruption.signal is not None:
        trust = ["trust=true"] if needs_trust(record["config"]) else []
        command = shlex.join(["cycletrain", "train", f"resume={folder.path}", *trust])
        logger.info("Stopped and saved at step %d. Continue with: %s", recipe.global_step, command)
        raise SystemExit(128 + monitor.interruption.signal)
    if skipped := int(recipe.skipped_steps):
        logger.info(
            "%d of %d steps were skipped, because a gradient was not finite.", skipped, settings.steps
        )
    print(f"{folder.path}: {describe_scores(monitor.scores)}")
    return monitor.scores["val/psnr"]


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
        wandb_id=earlier["wandb_id"] if earlier and in_place else secrets.token_hex(4),
        timed_steps=earlier.get("timed_steps", 0),
        timed_seconds=earlier.get("timed_seconds", 0.0),
    )


def _announce(recipe: Recipe, settings: Settings, hardware: Hardware, dataset: Dataset, step: int) -> None:
    sizes = ", ".join(
        f"{role} {type(network).__name__} ({sum(p.numel() for p in network.parameters()):,} parameters)"
        for role, network in recipe.results().items()
    )
    task = f"x{settings.scale} {settings.color}, on {hardware.name} in {hardware.precision}"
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
