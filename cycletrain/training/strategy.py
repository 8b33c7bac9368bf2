"""The one place where Lightning's training step is handed to the fast path."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor

from cycletrain.distributed.cluster import Cluster
from cycletrain.distributed.strategy import UnwrappedDDP
from cycletrain.engine.device import best_device
from cycletrain.errors import Refusal
from cycletrain.recipes import Recipe
from cycletrain.training.hardware import PRECISIONS, Hardware
from cycletrain.training.step.runner import StepRunner


class RunsRecipeSteps(Strategy):
    """Runs a recipe's step compiled or as a CUDA graph where it can, and its validation in fp32."""

    precision = "auto"
    hardware: Hardware
    runner: StepRunner | None = None

    def use(self, hardware: Hardware) -> None:
        self.hardware, self.precision_plugin = hardware, hardware.precision_plugin()

    def training_step(self, *_: Any, **__: Any) -> Any:
        """The runner draws the batch itself, because sampling is part of the graph that it captures."""
        recipe = self.lightning_module
        assert self.runner is not None and isinstance(recipe, Recipe)
        result = self.runner(recipe.global_step)
        recipe.updater.refuse_unused_loss(result)
        return result if isinstance(result, Tensor | Mapping) else None

    def validation_step(self, *arguments: Any, **options: Any) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*arguments, **options)


class RecipeStrategy(RunsRecipeSteps, SingleDeviceStrategy):
    """Gives a Lightning `Trainer` the command's fast step and precisions, on one device.

    With `precision="auto"`, the `precision` that the recipe was built with decides.
    """

    def __init__(self, precision: str = "auto") -> None:
        if precision not in PRECISIONS:
            raise Refusal(f"precision is {precision!r}, but should be one of {', '.join(PRECISIONS)}.")
        super().__init__(best_device())
        self.precision = precision


class RecipeDDPStrategy(RunsRecipeSteps, UnwrappedDDP):
    """The same on several devices, in the processes that the command has started."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, best_device())
