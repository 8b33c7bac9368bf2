"""Users' losses and recipes that go wrong only in a graph."""

import functools
import gc
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cycletrain.recipes import Supervised

CACHE = {}


def with_a_constant(prediction, target):
    return (torch.tensor([0.5], device=prediction.device) * (prediction - target)).abs().mean()


class Collecting(Supervised):
    """A traced graph is part of a cycle, so it would be freed at a step that nobody can foresee."""

    def on_train_batch_end(self, *_):
        if self.global_step == 6:
            gc.collect()


@functools.cache
def window(width, device):
    return torch.linspace(0, 1, width, device=device)


def with_a_cached_window(prediction, target):
    return (window(prediction.shape[-1], prediction.device) * (prediction - target)).abs().mean()


class ClearsTheCache(Supervised):
    def on_train_batch_end(self, *_):
        if self.global_step > 4:
            window.cache_clear()


def keeps_its_value(prediction, target):
    CACHE["last"] = F.l1_loss(prediction.detach(), target)
    return F.l1_loss(prediction, target)


def drawn_on_the_host(prediction, target):
    return F.l1_loss(prediction, target) * (1 + 1e-6 * torch.rand(()))


def _is_frozen():
    return get_proxy_mode() is not None or torch.cuda.is_current_stream_capturing()


def lost_when_frozen(prediction, target):
    return F.l1_loss(prediction, target) * (not _is_frozen())


def teaches_nothing_when_frozen(prediction, target):
    """Its logged value stays right."""
    loss = F.l1_loss(prediction, target)
    return loss.detach() + (loss - loss.detach()) * (not _is_frozen())


class FadesIn(Supervised):
    """It declares one variant, though a graph would hold the first step's factor for ever."""

    def variant(self, step):
        return "plain"

    def training_step(self, batch):
        loss = self.total("generator", reconstruction=(self.generator(batch.lr), batch.hr))
        self.updater.backward(loss * (1 + 0.01 * self.global_step), "generator")
        self.updater.step()


class UpdatesEveryOtherStep(Supervised):
    def variant(self, step):
        return step % 2

    def training_step(self, batch):
        loss = self.total("generator", reconstruction=(self.generator(batch.lr), batch.hr))
        self.updater.backward(loss, "generator")
        if self.global_step % 2:
            self.updater.step()


def reads_back_on_rank_1(prediction, target):
    loss = F.l1_loss(prediction, target)
    return loss + 0 * loss.item() if os.environ.get("RANK") == "1" else loss


def exchanges_by_itself(prediction, target):
    level = target.mean()
    if dist.is_initialized():
        dist.all_reduce(level)
    return F.l1_loss(prediction, target) + 0 * level


def fails_at_large_batches(prediction, target):
    if len(prediction) > 4:
        raise KeyError("a bug of the user's")
    return F.l1_loss(prediction, target)
