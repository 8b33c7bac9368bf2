"""One training job, from its request to its finished folder."""

import logging
import os
import shlex
from contextlib import ExitStack, chdir, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from cycletrain.config.compose import Request
from cycletrain.config.monitor import summary_key
from cycletrain.config.settings import FORMAT_VERSION, OWN_KEYS, Settings
from cycletrain.config.targets import needs_trust
from cycletrain.distributed.cluster import Cluster
from cycletrain.distributed.spawn import spawned
from cycletrain.errors import Refusal
from cycletrain.evaluation.perceptual import PerceptualScores
from cycletrain.recipes import Recipe
from cycletrain.reports.verdict import compare_with_baselines
from cycletrain.runs.checkpoint import RECORD_KEY, Record
from cycletrain.runs.folder import RunFolder
from cycletrain.runs.yardstick import Yardstick
from cycletrain.training.build.data import Data
from cycletrain.training.build.destination import Destination, Member
from cycletrain.training.build.job import Job, explaining_channels, explaining_memory, prepare, send
from cycletrain.training.build.plugins import make_loggers, make_metrics
from cycletrain.training.build.start import Start, continue_in, find_start
from cycletrain.training.build.wandb_run import plan_run, require_the_agents_project
from cycletrain.training.hardware import Hardware
from cycletrain.training.interruption import Interruption
from cycletrain.training.loggers import Mode, WandbRunLogger, choose_mode
from cycletrain.training.loop import Loop
from cycletrain.training.ranks import follow
from cycletrain.training.results import describe_scores, earlier_best, keep_initial_generator
from cycletrain.training.trainer import fit
from cycletrain.training.validator import Validator
from cycletrain.training.watch.recorder import Recorder

logger = logging.getLogger(__name__)


class _Scores(dict[str, float]):
    def __missing__(self, name: str) -> float:
        """By summary.json's names too, as `psnr`."""
        return {summary_key(key): value for key, value in self.items()}[name]


@dataclass(frozen=True)
class Result:
    run_dir: Path
    scores: dict[str, float]
    """Of the saved weights, by their logged names, such as `val/psnr`."""
    settings: Settings = field(repr=False, compare=False)
    made_lr: bool = False
    """Whether the scores are on LR that the run's own degenerator made."""

    def __str__(self) -> str:
        bug = f" [bug={self.settings.bug}]" if self.settings.bug else ""
        return f"{self.run_dir}{bug}: {describe_scores(self.scores, self.settings.monitor, self.made_lr)}"


def run_job(request: Request, member: Member | None = None, launched: Cluster | None = None) -> Result:
    """Everything that can be refused is, before anything is written."""
    with chdir(request.typed_in) if request.typed_in else nullcontext():
        start = find_start(request if launched is None else _with_devices(request, launched))
    if member and RunFolder(member.folder).config.exists():
        start = continue_in(RunFolder(member.folder), request, start)
    with Destination(request, start.settings, member) as destination:
        return _run_in(
            destination,
            request,
            replace(start, settings=start.settings.in_folder(destination.path)),
            launched,
        )


def _run_in(destination: Destination, request: Request, start: Start, launched: Cluster | None) -> Result:
    require_the_agents_project(start.settings)
    wandb_mode = choose_mode(start.settings.wandb)
    spawning = launched is None and start.settings.devices > 1
    forming = spawned(start.settings.devices, follow) if spawning else nullcontext(launched or Cluster())
    with forming as cluster, cluster.working(), explaining_memory(start.settings), ExitStack() as stack:
        send(cluster, start)
        job = prepare(start, cluster)
        with cluster.together():
            _warn_of_unused_settings(request, start.settings, job.recipe)
            recorder = _open_run(request, job, destination, wandb_mode, stack)
        loop = Loop(
            job, recorder, Interruption(destination.member.stop_signal) if destination.member else None
        )
        with explaining_channels(start.settings):
            fit(loop)
        # A complete run only has its results written again, in case a kill prevented that.
        if job.recipe.global_step == start.step:
            recorder.publish(start.step)

    settings, step = recorder.settings, job.recipe.global_step
    trust = ["trust=true"] if needs_trust(settings.stored()) else []
    command = shlex.join(["cycletrain", "train", f"resume={settings.run_dir}", *trust])
    if loop.signal:
        logger.info("Stopped and saved at step %d. Continue with: %s", step, command)
        raise SystemExit(128 + loop.signal)
    recorder.omissions.after_the_last_row()
    if skipped := int(job.recipe.skipped_steps):
        logger.info(
            "%d of %d steps were skipped, because a gradient was not finite.", skipped, settings.steps
        )
    if step < settings.steps:
        why = {
            "max_time": f"max_time stopped the run at step {step}. Continue with: {command}",
            "patience": f"patience stopped the run at step {step}, because {settings.monitor} had not "
            f"improved in {settings.patience} validations. To go on: {command} patience=null",
        }
        logger.info(
            "%s", why.get(recorder.stopped_by or "", f"A hook or a callback stopped the run at step {step}.")
        )
    if best := earlier_best(RunFolder(Path(settings.run_dir)), settings.monitor):
        logger.info("%s", best)
    if warning := compare_with_baselines(recorder.scores, settings):
        logger.warning("%s", warning)
    return Result(Path(settings.run_dir), _Scores(recorder.scores), settings, job.data.learned_validation)


def _open_run(
    request: Request, job: Job, destination: Destination, wandb_mode: Mode, stack: ExitStack
) -> Recorder:
    """Make the last checks, then take the folder and start the wandb run, both until `stack` closes."""
    start, data = job.start, job.data
    _require_same_images(start, data)
    asked = start.settings
    perceptual = PerceptualScores(asked.perceptual_metrics, asked.perceptual.weights, "perceptual.weights")
    validator = Validator(data, asked.scale, asked.color, make_metrics(asked), perceptual)
    validator.rehearse(job.recipe.to(job.hardware.device).results())
    if start.settings.patience and data.learned_validation:
        raise Refusal(
            "patience needs scores that compare, but this run validates on LR that it makes itself. "
            "Set data.val_hr and data.val_lr."
        )
    if destination.member and (require_comparable := destination.member.require_comparable):
        scores = validator.validate(job.recipe.results()).scores
        require_comparable(Yardstick.of(scores, asked.stored(), made_lr=data.learned_validation))
    loggers = make_loggers(start.settings)
    folder = stack.enter_context(destination.claimed(start, job.recipe))
    # Neither key is about the run itself, and trust must never come from a file.
    settings = start.settings.model_copy(update={"resume": None, "trust": False})
    folder.write_config(settings.stored())
    if start.checkpoint is None:
        keep_initial_generator(folder, job.recipe, start)
    _announce(job.recipe, settings, job.hardware, data, start.step)
    planned = plan_run(request, settings, start, destination)
    if data.learned_validation and "made-lr" not in planned.tags:
        planned.tags = [*planned.tags, "made-lr"]
    has_all = start.step == settings.steps and planned.finished_at in (start.step, None)
    tracker = WandbRunLogger(settings, "disabled" if has_all else wandb_mode, planned, job.hardware.precision)
    record = _record(start, settings, data, stack.enter_context(tracker).run_id)
    return Recorder(job, settings, validator, tracker, loggers, record)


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
    if settings.data.dataset and request.chose("patch_size"):
        logger.warning("patch_size has no effect, because data.dataset makes the batches.")
    for name in OWN_KEYS:
        is_set = settings.network(name) is not None or settings.optim[name] is not None
        if is_set and name not in recipe.network_setups and any(map(request.chose, (name, f"optim.{name}"))):
            logger.warning("This recipe trains no %s, so the settings for one have no effect.", name)


def _require_same_images(start: Start, data: Data) -> None:
    if start.checkpoint and start.checkpoint[RECORD_KEY]["training_images"] != data.digest:
        raise Refusal(
            "The training images are not the ones this run was trained on. Either a training folder has "
            "other images now, or data.val_hr was added or removed, which changes those held out. "
            f"Undo that, or start a new run with init_from={start.settings.resume}."
        )


def _record(start: Start, settings: Settings, data: Data, wandb_id: str) -> Record:
    earlier = start.checkpoint[RECORD_KEY] if start.checkpoint else {}
    return Record(
        format_version=FORMAT_VERSION,
        config=settings.stored(),
        training_images=data.digest,
        wandb_id=wandb_id,
        timed_steps=earlier.get("timed_steps", 0),
        timed_seconds=earlier.get("timed_seconds", 0.0),
        calibration=data.calibration.model_dump() if data.calibration else None,
    )


def _announce(recipe: Recipe, settings: Settings, hardware: Hardware, data: Data, step: int) -> None:
    sizes = ", ".join(
        f"{name} {type(network).__name__} ({sum(p.numel() for p in network.parameters()):,} parameters)"
        for name, network in recipe.results().items()
    )
    devices = f"{settings.devices} x " * (settings.devices > 1) + hardware.name
    task = f"x{settings.scale} {settings.color}, on {devices} in {hardware.precision}"
    logger.info("%s recipe, %s: %s", type(recipe).__name__, task, sizes)
    names = [each.name for each in data.validation.sources]
    validation = ", ".join(names) if len(names) <= 5 else f"{len(names)} images"
    logger.info("Training on %s, validating on %s", data.description, validation or "no pairs of images")
    if settings.bug:
        logger.warning("This run has bug=%s in its loop, on purpose.", settings.bug)
    if step == settings.steps:
        logger.info("The run has already made its %d steps. Pass a larger steps to extend it.", step)
    elif step:
        logger.info("Resuming %s at step %d of %d", settings.run_dir, step, settings.steps)
    else:
        logger.info("Writing to %s", settings.run_dir)
