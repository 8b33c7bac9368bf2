"""Users' code that changes a weight or a learning rate as the run goes on."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn

from cycletrain.recipes import Supervised

BOOST = {"weight": 0.0}
RATES_USED = []


class Smoothed(Supervised):
    """Adds a term of its own beside `self.total`. Subclasses keep its weight in different places."""

    def weight(self):
        return 5.0

    def variant(self, step):
        return "plain"

    def training_step(self, batch):
        for lr, hr in self.parts(batch):
            output = self.generator(lr)
            smooth = output.diff().abs().mean()
            loss = self.total("generator", reconstruction=(output, hr)) + self.weight() * smooth
            self.updater.backward(loss, "generator")
            self.log("weight", self.weight() * torch.ones_like(smooth))
        self.updater.step()


def spell(step):
    """It is 0 both at the start and at the end, where the start-up check looks."""
    return 5.0 if 4 <= step < 6 else 0.0


class InHparams(Smoothed):
    def weight(self):
        return self.hparams.smooth

    def on_train_batch_start(self, *_):
        self.hparams.smooth = spell(self.global_step)
        self.batches_seen = self.global_step  # The step does not read it.


class ByTheStepsNumber(Smoothed):
    def weight(self):
        return spell(self.global_step)


class FromValidation(Smoothed):
    def weight(self):
        return 5.0 * ("val/psnr" in self.trainer.callback_metrics)


class InATerm(Supervised):
    def on_train_batch_end(self, *_):
        self.network_setups["generator"].terms[0].weight = 1 - spell(self.global_step)


class Boosts(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        BOOST["weight"] = spell(trainer.global_step)


def boosted(prediction, target):
    return BOOST["weight"] * prediction.diff().abs().mean()


def halves(step, steps):
    return 0.5**step


class Spy(torch.optim.SGD):
    def step(self):
        RATES_USED.append(self.param_groups[0]["lr"])
        return super().step()


class Scheduled(Supervised):
    def on_train_start(self):
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.trainer.optimizers[0], 2, 0.1)

    def on_train_batch_end(self, *_):
        self.scheduler.step()


class ScheduledInTheStep(Scheduled):
    def variant(self, step):
        return "plain"

    def training_step(self, batch):
        super().training_step(batch)
        self.scheduler.step()

    def on_train_batch_end(self, *_):
        pass


class HalvedAtValidation(Supervised):
    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class HalvedForEachStep(Supervised):
    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


def with_two_rates(parameters, lr):
    first, *rest = parameters
    return torch.optim.SGD([{"params": rest}, {"params": [first], "lr": 0.0}], lr)


class ByHand(Supervised):
    def training_step(self, batch):
        for lr, hr in self.parts(batch):
            self.manual_backward(F.l1_loss(self.generator(lr), hr))
        self.optimizers().step()


class BackwardAfterTheLoop(Supervised):
    def training_step(self, batch):
        totals = [
            self.total("generator", reconstruction=(self.generator(lr), hr)) for lr, hr in self.parts(batch)
        ]
        self.updater.backward(sum(totals), "generator")
        self.updater.step()


class Uncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, prediction, target):
        return F.l1_loss(prediction, target) * (-self.log_scale).exp() + self.log_scale


class Wrapped:
    def __init__(self):
        self.inner = Uncertainty()

    def __call__(self, prediction, target):
        return self.inner(prediction, target)


class Pretrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 2, 3).eval()

    def forward(self, prediction, target):
        return F.l1_loss(self.features(prediction), self.features(target))


class Dropped(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Dropout(1.0))

    def forward(self, prediction, target):
        return super().forward(torch.ones(())).item()
