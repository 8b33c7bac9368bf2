"""Bringing to the leader what each rank has of the logs and the checkpoint."""

import torch.distributed as dist

from cycletrain.engine.tally import Count
from cycletrain.recipes import ImageHistory
from cycletrain.training.build.job import Job


def pool(job: Job, *, histories: bool) -> None:
    cluster, tally = job.cluster, job.recipe.tally
    if cluster.size == 1:
        return
    others = cluster.gather(tally.take() if cluster.rank else {})[1:]
    for counts in () if cluster.rank else others:
        tally.absorb({name: Count(*count) for name, count in counts.items()}, job.hardware.device)
    own = cluster.places(job.start.settings.batch_size)
    for module in job.recipe.modules() if histories else ():
        for buffer in module.buffers() if isinstance(module, ImageHistory) else ():
            buffer[: own.start].zero_()
            buffer[own.stop :].zero_()
            dist.all_reduce(buffer)
