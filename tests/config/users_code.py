"""Classes that are given a secret or a folder."""

from pathlib import Path

import lightning
from torch import nn

from cycletrain.networks import Compact
from cycletrain.recipes import Supervised

GIVEN = []


class Notify(lightning.Callback):
    def __init__(self, **arguments):
        GIVEN.append(arguments)


class Marks(lightning.Callback):
    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_end(self, trainer, _):
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{trainer.global_step}").touch()


class Licensed(nn.Sequential):
    def __init__(self, token, **_):
        super().__init__(Compact(1, 2, 8, 1))
        GIVEN.append({"token": token})


class Remembers(Supervised):
    def __init__(self, token):
        super().__init__()
        self.save_hyperparameters()
