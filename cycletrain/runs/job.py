"""What every rank builds for a run, and how the leader tells the others which run that is."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from cycletrain.errors import Refusal
from cycletrain.recipes import Recipe
from cycletrain.recipes.stepper import Stepper
from cycletrain.runs.assemble import assemble_recipe
from cycletrain.runs.dataset import Dataset, load_dataset
from cycletrain.runs.hardware import Hardware
from cycletrain.runs.ranks.cluster import Cluster, SharedRefusal
from cycletrain.runs.settings import Settings
from cycletrain.runs.start import Start


@dataclass(frozen=True)
class Job:
    start: Start
    cluster: Cluster
    hardware: Hardware
    recipe: Recipe
    dataset: Dataset
    stepper: Stepper


def prepare(start: Start, cluster: Cluster) -> Job:
    settings = start.settings
    with cluster.together():
        places = cluster.places(settings.batch_size)
        hardware = Hardware(settings.precision, fast=settings.fast, alone=cluster.size == 1)
        recipe = assemble_recipe(settings, start.weights, places.start)
        dataset = load_dataset(settings, recipe, hardware.device, places)
    if len(set(cluster.gather(dataset.digest))) > 1:
        raise SharedRefusal("The training folders do not hold the same images on every machine.")
    fast = hardware.fast_path(settings.steps, settings.compile)
    stepper = Stepper(recipe, dataset.batches, hardware.autocast, fast, settings.gradients_every)
    return Job(start, cluster, hardware, recipe, dataset, stepper)


def send(cluster: Cluster, start: Start) -> None:
    """With the checkpoint, so that only the leader needs the run folder."""
    if cluster.size > 1:
        buffer = io.BytesIO()
        torch.save((start.settings.model_dump(), start.checkpoint), buffer)
        cluster.share(buffer.getvalue())


def receive(cluster: Cluster) -> Start | int:
    """A run to join, or the status to exit with."""
    content = cluster.share()
    if content.isdigit():
        return int(content)
    config, checkpoint = torch.load(io.BytesIO(content), weights_only=True)
    return Start(Settings.model_validate(config), checkpoint=checkpoint)


@contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        if not (on_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise Refusal(
            f"The {'GPU' if on_gpu else 'machine'} has run out of memory. Raise accumulate (now "
            f"{settings.accumulate}), which trains the same model and may change on resume. Or lower "
            f"batch_size ({settings.batch_size}), patch_size ({settings.patch_size}), or the networks' width "
            "and depth. If it happened in validation, give data.val_hr smaller images."
        ) from error
