"""Everything that a recipe's `training_step` leaves unsaid."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.data.batches import Pair, Triple
from cycletrain.data.draws import Draws
from cycletrain.engine.average import MovingAverage
from cycletrain.engine.lightning import join_trainer
from cycletrain.engine.loading import adapt_loaded_state
from cycletrain.engine.managed import ManagedUpdater
from cycletrain.engine.tally import Tally
from cycletrain.engine.updater import StepReport
from cycletrain.images.similarity import psnr, ssim
from cycletrain.losses import SSIMLoss
from cycletrain.recipes.learner import Learner, Term

logger = logging.getLogger(__name__)

RECONSTRUCTION = "reconstruction"
LOGGED_PER_NETWORK = ("loss", "ssim", "psnr", "learning_rate", "grad_norm")
LOGGED_PER_ROLE = {"noise": ("sigma",), "critic": ("real_score", "fake_score", "accuracy", "spread")}

Batch = TypeVar("Batch", Pair, Triple)


class Recipe(LightningModule):
    """A subclass declares `comparisons` and writes `training_step`, with `parts`, `total` and `updater`."""

    comparisons: ClassVar[Mapping[str, tuple[str, ...]]]
    """For each network that learns, the names under which the step hands pairs of images to `total`."""
    data_kind: ClassVar[Literal["pairs", "few_pairs", "unpaired"]] = "pairs"
    """What the folders hold. Anything but pairs comes as a `Triple`."""
    critic_sees: ClassVar[Literal["lr", "hr"]] = "hr"
    margin = 0
    """LR pixels around each HR patch of a `Triple`."""

    generator: nn.Module
    degenerator: nn.Module
    critic: nn.Module
    noise: nn.Module
    updater: ManagedUpdater
    skipped_steps: Tensor
    _batch_skipped: Tensor
    _draws_step: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.tally = Tally()
        self.term_hook: Callable[[str, str, Tensor], None] | None = None
        """Sees each network's name, term's name and weighted value while its graph is whole."""
        self._share, self._served = 1.0, 0
        self._dead_terms: set[str] = set()
        self.register_buffer("skipped_steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("_batch_skipped", torch.zeros((), dtype=torch.bool), persistent=False)
        self.register_buffer("_draws_step", torch.zeros((), dtype=torch.int64), persistent=False)

    def assemble(
        self,
        learners: Mapping[str, Learner],
        *,
        accumulate: int = 1,
        max_norm: float | None = None,
        ema_decay: float | None = None,
        seed: int = 0,
        first_place: int = 0,
    ) -> None:
        """Take the networks and all that trains them. Apart from `__init__`, which is a subclass's own."""
        self.learners = dict(learners)
        for name, learner in learners.items():
            self.add_module(name, learner.network)
        self._terms = nn.ModuleDict({name: nn.ModuleList(each.terms) for name, each in learners.items()})
        self.average = MovingAverage(self.generator, ema_decay) if ema_decay else None
        self._accumulate, self._max_norm, self._seed = accumulate, max_norm, seed
        self._first_place = first_place

    def parts(self, batch: Batch) -> Iterator[Batch]:
        """The micro-batches of `batch`. While they are being served, `total` divides by their number."""
        self._share = 1 / self._accumulate
        # Spectral norm iterates at each forward pass, so every part starts from where the first did.
        buffers = self.critic.named_buffers() if "critic" in self.learners and self._accumulate > 1 else ()
        kept = [(buffer, buffer.clone()) for name, buffer in buffers if name.endswith(("_u", "_v"))]
        try:
            for part in zip(*(images.chunk(self._accumulate) for images in batch), strict=True):
                for buffer, value in kept:
                    buffer.detach().copy_(value)
                yield type(batch)(*part) if isinstance(batch, Triple) else Pair(*part)
                self._served += len(part[0])
        finally:
            self._share, self._served = 1.0, 0

    def once(self, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Lets two phases share a forward pass. Micro-batches repeat it, because they are to save memory."""
        if self._accumulate > 1:
            return forward
        results: list[Tensor] = []

        def shared(images: Tensor) -> Tensor:
            if not results:
                results.append(forward(images))
            return results[0]

        return shared

    def draws(self, part: Tensor) -> Draws:
        """Random numbers for the samples of the part being served, whichever way the batch is split."""
        first = self._first_place + self._served
        places = torch.arange(first, first + len(part), device=part.device)
        return Draws(self._seed, self._draws_step, places).within("recipe")

    def total(self, network: str, **pairs: tuple[Tensor, ...]) -> Tensor:
        """The weighted sum of the network's terms on these (prediction, target) pairs. It logs each term."""
        values: dict[str, Tensor] = {}
        logged: dict[str, Tensor] = {}
        for term in self.learners[network].terms:
            if len(pairs.get(term.of, ())) and term.is_due(self.global_step):
                logged[term.name] = term(*pairs[term.of])
                values[term.name] = term.weight * term.every * logged[term.name]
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

    def terms_of(self, network: str, pair: str) -> list[Term]:
        """Those that this step will compute on that pair, which need not be made if there is none."""
        terms = self.learners[network].terms
        return [term for term in terms if term.of == pair and term.is_due(self.global_step)]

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
        variant = self.variant(step)
        due = tuple(term.is_due(step) for learner in self.learners.values() for term in learner.terms)
        return None if variant is None else (variant, due)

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
        seed = (self._seed * 0x9E3779B1 + self._first_place * 0x85EBCA6B + step + 1) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        self._batch_skipped.zero_()
        self._draws_step.fill_(step)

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
