"""Everything that a recipe's `training_step` leaves unsaid."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.data.patches import Pair
from cycletrain.engine.average import MovingAverage
from cycletrain.engine.lightning import join_trainer
from cycletrain.engine.loading import adapt_loaded_state
from cycletrain.engine.managed import ManagedUpdater
from cycletrain.engine.tally import Tally
from cycletrain.engine.updater import StepReport
from cycletrain.images.similarity import psnr, ssim
from cycletrain.losses import SSIMLoss
from cycletrain.recipes.learner import Learner

logger = logging.getLogger(__name__)

RECONSTRUCTION = "reconstruction"
LOGGED_PER_NETWORK = ("loss", "ssim", "psnr", "learning_rate", "grad_norm")


class Recipe(LightningModule):
    """A subclass declares `comparisons` and writes `training_step`, with `parts`, `total` and `updater`."""

    comparisons: ClassVar[Mapping[str, tuple[str, ...]]]
    """For each network that learns, the names under which the step hands pairs of images to `total`."""

    generator: nn.Module
    degenerator: nn.Module
    updater: ManagedUpdater
    skipped_steps: Tensor
    _batch_skipped: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.tally = Tally()
        self.term_hook: Callable[[str, str, Tensor], None] | None = None
        """Sees each network's name, term's name and weighted value while its graph is whole."""
        self._share = 1.0
        self._dead_terms: set[str] = set()
        self.register_buffer("skipped_steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("_batch_skipped", torch.zeros((), dtype=torch.bool), persistent=False)

    def assemble(
        self,
        learners: Mapping[str, Learner],
        *,
        accumulate: int = 1,
        max_norm: float | None = None,
        ema_decay: float | None = None,
        seed: int = 0,
    ) -> None:
        """Take the networks and all that trains them. Apart from `__init__`, which is a subclass's own."""
        self.learners = dict(learners)
        for name, learner in learners.items():
            self.add_module(name, learner.network)
        self._terms = nn.ModuleDict({name: nn.ModuleList(each.terms) for name, each in learners.items()})
        self.average = MovingAverage(self.generator, ema_decay) if ema_decay else None
        self._accumulate, self._max_norm, self._seed = accumulate, max_norm, seed

    def parts(self, batch: Pair) -> Iterator[Pair]:
        """The micro-batches of `batch`. While they are being served, `total` divides by their number."""
        self._share = 1 / self._accumulate
        try:
            yield from map(Pair, batch.lr.chunk(self._accumulate), batch.hr.chunk(self._accumulate))
        finally:
            self._share = 1.0

    def total(self, network: str, **pairs: tuple[Tensor, ...]) -> Tensor:
        """The weighted sum of the network's terms on these (prediction, target) pairs. It logs each term."""
        values: dict[str, Tensor] = {}
        logged: dict[str, Tensor] = {}
        for term in self.learners[network].terms:
            if term.of in pairs:
                logged[term.name] = term(*pairs[term.of])
                values[term.name] = term.weight * logged[term.name]
                if torch.is_grad_enabled() and not values[term.name].requires_grad:
                    self._warn_of_dead_term(f"{network}/{term.name}")
                if self.term_hook is not None:
                    self.term_hook(network, term.name, values[term.name])
                if term.of == RECONSTRUCTION and type(term.loss) is SSIMLoss:
                    logged["ssim"] = 1 - logged[term.name].detach()
        if not values:
            raise ValueError(f"No loss term of the {network} is of any of these pairs: {', '.join(pairs)}.")
        logged["loss"] = torch.stack(list(values.values())).sum()
        if RECONSTRUCTION in pairs:
            with torch.no_grad():
                logged["psnr"] = psnr(*pairs[RECONSTRUCTION])
                if "ssim" not in logged:
                    logged["ssim"] = ssim(*pairs[RECONSTRUCTION])
        self.tally.add({f"{network}/{name}": value for name, value in logged.items()})
        return logged["loss"] * self._share

    def results(self) -> dict[str, nn.Module]:
        """The networks to score and save: the generator's average stands in for it, if there is one."""
        networks = {name: learner.network for name, learner in self.learners.items()}
        return networks if self.average is None else networks | {"generator": self.average.network}

    def variant(self, step: int) -> Hashable:
        """Override it to let steps be compiled and captured. Steps of one variant must take the same
        Python branches, because a graph freezes them. None runs the step as plain Python."""
        return None

    def declared_variant(self, step: int) -> Hashable:
        """None if a subclass has replaced the `training_step` that the declaration was made for."""
        for cls in type(self).__mro__:
            if "variant" in vars(cls):
                break
            if "training_step" in vars(cls):
                return None
        return self.variant(step)

    def prepare(self, step: int) -> None:
        """Set the learning rates and the random state for the batch that follows `step` finished ones."""
        for name, optimizer in self.owned_optimizers.items():
            rate = self.learners[name].learning_rate(step)
            for group in optimizer.param_groups:
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate)
                else:
                    group["lr"] = rate
        # Dropout and the like then depend on the step alone, so a resumed run draws the same numbers.
        seed = (self._seed * 0x9E3779B1 + step + 1) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        self._batch_skipped.zero_()

    def configure_optimizers(self) -> list[Optimizer]:
        self.owned_optimizers = {
            name: learner.make_optimizer(learner.network.parameters())
            for name, learner in self.learners.items()
        }
        for optimizer in self.owned_optimizers.values():
            adapt_loaded_state(optimizer)
        self.updater = ManagedUpdater(
            self.owned_optimizers, self._after_step, scaler=join_trainer(self), max_norm=self._max_norm
        )
        return list(self.owned_optimizers.values())

    def on_train_start(self) -> None:
        self.tally.to(self.device)

    def on_train_batch_start(self, *_: Any) -> None:
        self.prepare(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tally"] = self.tally.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.tally.load_state_dict(checkpoint["tally"])

    def _warn_of_dead_term(self, name: str) -> None:
        if name not in self._dead_terms:
            self._dead_terms.add(name)
            logger.warning(
                "The loss term %s has no gradient, so it teaches nothing. Look for detach().", name
            )

    def _after_step(self, report: StepReport) -> None:
        self.tally.add({f"{name}/grad_norm": norm for name, norm in report.grad_norms.items()})
        # A batch counts as one skipped step however many of its updates were skipped.
        self.skipped_steps += ~(report.applied | self._batch_skipped)
        self._batch_skipped |= ~report.applied
        if self.average is not None and "generator" in report.grad_norms:
            self.average.update(self.generator, report.applied)
