"""Recipes, datasets and callbacks as users write them."""

import random
from collections import Counter

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from cycletrain.recipes import Recipe, Supervised
from tests.support import photo_tensor

SEEN = Counter()


class Distil(Recipe):
    comparisons = {"generator": ("reconstruction", "imitation"), "teacher": ("reconstruction",)}

    def variant(self, step):
        return "plain"

    def training_step(self, batch, batch_idx):
        for lr, hr in self.parts(batch):
            taught, learnt = self.teacher(lr), self.generator(lr)
            self.updater.backward(
                self.total("teacher", reconstruction=(taught, hr)), "teacher", retain_graph=True
            )
            loss = self.total("generator", reconstruction=(learnt, hr), imitation=(learnt, taught))
            self.updater.backward(loss, "generator")
            self.log("gap", (learnt - taught).abs().mean())
        self.updater.step()


class FromAFrozenTeacher(Recipe):
    comparisons = {"generator": ("reconstruction",)}

    def training_step(self, batch):
        loss = self.total("generator", reconstruction=(self.generator(batch.lr), self.teacher(batch.lr)))
        self.updater.backward(loss, "generator")
        self.updater.step()


class InTurns(Recipe):
    comparisons = {"generator": ("reconstruction",), "degenerator": ("reconstruction",)}

    def training_step(self, batch):
        lr, hr = batch
        self.updater.backward(
            self.total("degenerator", reconstruction=(self.degenerator(hr), lr)), "degenerator"
        )
        self.updater.step()
        cycled = self.generator(self.degenerator(hr))
        self.updater.backward(self.total("generator", reconstruction=(cycled, hr)), "generator")
        self.updater.step()


class Pasted(InTurns):
    """The same, in the words of Lightning's own GAN tutorial."""

    def training_step(self, batch, batch_idx):
        (lr, hr), (for_generator, for_degenerator) = batch, self.optimizers()
        for_degenerator.zero_grad()
        self.manual_backward(self.total("degenerator", reconstruction=(self.degenerator(hr), lr)))
        for_degenerator.step()
        self.toggle_optimizer(for_generator)
        loss = self.total("generator", reconstruction=(self.generator(self.degenerator(hr)), hr))
        self.manual_backward(loss)
        self.clip_gradients(for_generator, gradient_clip_val=1000, gradient_clip_algorithm="norm")
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        self.log_dict({"g_loss": loss, "number": batch_idx}, prog_bar=True)


class WithoutSuper(Supervised):
    def on_train_start(self):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        SEEN[batch.hr.shape, batch_idx] += 1

    def on_save_checkpoint(self, checkpoint):
        pass

    def on_load_checkpoint(self, checkpoint):
        pass


class HalvesTheRate(Supervised):
    def on_train_batch_start(self, *_):
        self.optimizers().param_groups[0]["lr"] = 0.5**self.global_step / 100


class ClampsAfterEachStep(Supervised):
    def on_train_batch_end(self, *_):
        for parameter in self.generator.parameters():
            parameter.data.clamp_(-0.1, 0.1)


class Validates(Supervised):
    def validation_step(self, batch, batch_idx):
        assert not self.generator.training
        self.log("l1", F.l1_loss(self.generator(batch.lr), batch.hr))


class Misspells(Supervised):
    def training_step(self, batch):
        pair = self.generator(batch.lr), batch.hr
        self.updater.backward(self.total("generator", reconstruction=pair, cylce=pair), "generator")
        self.updater.step()


class HasAnExtraModule(Supervised):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(1, 1, 1)


class KeepsAModuleInAList(Supervised):
    def __init__(self):
        super().__init__()
        self.heads = {"first": [nn.Conv2d(1, 1, 1)]}


class AddsAModuleAtTheStart(Supervised):
    def on_train_start(self):
        self.head = nn.Conv2d(1, 1, 1)


class AddsAModuleInAStep(Supervised):
    def training_step(self, batch):
        self.head = nn.Conv2d(1, 1, 1)
        super().training_step(batch)


class ForgetsABackward(InTurns):
    def training_step(self, batch):
        lr, hr = batch
        self.total("degenerator", reconstruction=(self.degenerator(hr), lr))
        self.updater.backward(self.total("generator", reconstruction=(self.generator(lr), hr)), "generator")
        self.updater.step()


class StepsWithoutAGradient(InTurns):
    def training_step(self, batch):
        self.manual_backward(self.total("generator", reconstruction=(self.generator(batch.lr), batch.hr)))
        for optimizer in self.optimizers():
            optimizer.step()


class DrawsToItsLogger(Supervised):
    def on_validation_epoch_end(self):
        self.logger.experiment.add_image("black", torch.zeros(1, 4, 4))


class LogsToItsLogger(Supervised):
    def on_train_batch_end(self, *_):
        self.logger.log_metrics({"own": 1.0}, self.global_step)


class LogsAMaximum(Supervised):
    def validation_step(self, batch):
        self.log("brightest", batch.hr.max(), reduce_fx="max")


class LogsAtTheEpochsEnd(Supervised):
    def on_train_epoch_end(self):
        self.log("epochs", 1)


class IsFromLightning1(Supervised):
    def validation_epoch_end(self, outputs):
        pass


class BuildsItsOwnGenerator(Supervised):
    def __init__(self):
        super().__init__()
        self.generator = nn.Conv2d(1, 1, 1)


class ReturnsItsLoss(Supervised):
    def training_step(self, batch):
        return F.l1_loss(self.generator(batch.lr), batch.hr)


class HasItsOwnOptimizers(Supervised):
    def configure_optimizers(self):
        return torch.optim.SGD(self.generator.parameters(), 0.1)


class UsesTheDegenerator(Supervised):
    def training_step(self, batch):
        super().training_step(type(batch)(self.degenerator(batch.hr), batch.hr))


class Regression(Recipe):
    """No images, and no generator."""

    comparisons = {"line": ("fit",)}

    def training_step(self, batch):
        self.updater.backward(self.total("line", fit=(self.line(batch["x"]), batch["y"])), "line")
        self.updater.step()

    def validation_step(self, batch):
        self.log("val/error", (self.line(batch["x"]) - batch["y"]).abs().mean())


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        x = torch.tensor([index / 30])
        return {"x": x, "y": 2 * x - 1, "name": f"point {index}"}


class NoisyCrops(torch.utils.data.Dataset):
    """It draws from Python's generator and from torch's."""

    def __init__(self, factor=1, length=12):
        self.photos, self.factor, self.length = photo_tensor(side=40), factor, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        SEEN[index] += 1
        top = random.randrange(20)
        clean = self.factor * self.photos[index % 2, :, top : top + 20, :20]
        return (clean + 0.1 * torch.randn_like(clean)).clamp(min=0), clean


class OneBadCrop(NoisyCrops):
    def __getitem__(self, index):
        if index == 9:
            raise OSError("unreadable")
        return super().__getitem__(index)


class Counts(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("largest", max(each.grad.abs().max() for each in module.generator.parameters()))

    def on_validation_end(self, trainer, module):
        SEEN["validations"] += 1
        SEEN["psnr"] = float(trainer.callback_metrics["val/psnr"])


def total_variation(image):
    return image.diff(dim=-1).abs().mean()


def largest_error(prediction, target):
    return (prediction - target).abs().max()
