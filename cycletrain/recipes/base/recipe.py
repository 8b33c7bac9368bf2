"""The base class of recipes: a LightningModule whose networks, losses and optimisers a config builds."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer

from cycletrain.data.draws import Draws
from cycletrain.engine.average import MovingAverage
from cycletrain.engine.internals import tree_flatten, tree_unflatten
from cycletrain.engine.lightning import join_trainer
from cycletrain.engine.loading import adapt_loaded_state
from cycletrain.engine.tally import Tally
from cycletrain.engine.updater import StepReport
from cycletrain.errors import Refusal, nearest
from cycletrain.images.similarity import SSIM_WINDOW, psnr, ssim
from cycletrain.losses import SSIMLoss
from cycletrain.recipes.base.logged import as_logged
from cycletrain.recipes.base.terms import NetworkSetup, Shares, Term
from cycletrain.recipes.base.updater import RecipeUpdater, ScheduledRates, SteppedByHand

logger = logging.getLogger(__name__)

RECONSTRUCTION, PAIRED = "reconstruction", "paired"
LOGGED_PER_NETWORK = ("loss", "ssim", "psnr", "learning_rate", "grad_norm")
LOGGED_BY_NAME = {"noise": ("sigma",), "critic": ("real_score", "fake_score", "accuracy", "spread")}
USERS = "logged:"
"""Marks in the tally what came through `self.log`."""
NO_LIGHTNING_DDP = (
    "Lightning's parallel strategies cannot train a recipe, because their wrapper rejects a backward pass "
    "for one network alone. Use `cycletrain train devices=N`, or one device with "
    "strategy=cycletrain.RecipeStrategy()."
)

Batch = TypeVar("Batch")


class Recipe(LightningModule):
    """A subclass declares `comparisons` and writes `training_step`, with `parts`, `total` and `updater`."""

    comparisons: ClassVar[Mapping[str, tuple[str, ...]]]
    """For each network that learns, the names under which the step hands pairs of images to `total`."""
    data_kind: ClassVar[Literal["pairs", "domains", "few_pairs", "unpaired"]] = "pairs"
    """What the folders hold. The first two come as a `Pair`, and the others as a `Triple`."""
    critic_sees: ClassVar[Literal["lr", "hr"]] = "hr"
    margin = 0
    """LR pixels around each HR patch of a `Triple`."""

    updater: RecipeUpdater
    skipped_steps: Tensor
    _batch_skipped: Tensor
    _draws_step: Tensor

    if TYPE_CHECKING:  # Networks are attributes, under whatever names the config gives them.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.tally = Tally()
        self.term_hook: Callable[[str, str, Tensor], None] | None = None
        """Sees each network's name, term's name and weighted value while its graph is whole."""
        self.on_attach: Callable[[Recipe, Trainer], None] | None = None
        """Called with each Trainer that is given the recipe, before any hook."""
        self._served = 0
        self._dead_terms: set[str] = set()
        self.register_buffer("skipped_steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("_batch_skipped", torch.zeros((), dtype=torch.bool), persistent=False)
        self.register_buffer("_draws_step", torch.zeros((), dtype=torch.int64), persistent=False)

    # What a training_step uses.

    def parts(self, batch: Batch) -> Iterator[Batch]:
        """The micro-batches of `batch`. While they are served, each backward divides by their number."""
        count, (leaves, layout) = self._accumulate, tree_flatten(batch)
        if count > 1 and not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise Refusal(f"accumulate is {count}, but only a batch of tensors can be split into parts.")
        # Spectral norm iterates at each forward pass, so every part starts from where the first did.
        buffers = self.named_buffers() if count > 1 else ()
        kept = [
            (each, each.clone())
            for name, each in buffers
            if name.endswith(("._u", "._v", "weight_u", "weight_v"))
        ]
        self.updater.parts = count
        self.updater.in_parts |= count > 1
        try:
            for part in zip(*(leaf.chunk(count) if count > 1 else [leaf] for leaf in leaves), strict=True):
                for buffer, value in kept:
                    buffer.detach().copy_(value)
                yield tree_unflatten(part, layout)
                if self.updater.awaits_backward:
                    raise Refusal(
                        f"accumulate is {count}, but the step leaves a part's loss for later, which keeps "
                        "every part's graph in memory. Call backward inside the loop over self.parts(batch)."
                    )
                self._served += len(part[0]) if count > 1 else 0
        finally:
            self.updater.parts, self._served = 1, 0

    def total(self, network: str, **pairs: tuple[Tensor, ...] | Tensor) -> Tensor:
        """The weighted sum of the network's terms on these (prediction, target) pairs. It logs each term."""
        self._require_declared(network, list(pairs))
        given = {name: (pair,) if isinstance(pair, Tensor) else pair for name, pair in pairs.items()}
        setup, values, logged = self.network_setups[network], {}, {}
        scored = PAIRED if len(given.get(PAIRED, ())) else RECONSTRUCTION
        for term in setup.terms:
            if len(given.get(term.of, ())) and term.is_due(self.global_step):
                logged[term.name] = term(*given[term.of])
                values[term.name] = term.weight * term.every * logged[term.name]
                if term.scheduled is not None:
                    logged[f"weight/{term.name}"] = term.scheduled
                    values[term.name] = term.scheduled * values[term.name]
                if network in self._term_shares:
                    values[term.name] = self._term_shares[network](term.name) * values[term.name]
                if setup.optimization and torch.is_grad_enabled() and not values[term.name].requires_grad:
                    self._warn_of_dead_term(f"{network}/{term.name}")
                if self.term_hook is not None:
                    self.term_hook(network, term.name, values[term.name])
                if term.of == scored and type(term.loss) is SSIMLoss:
                    logged["ssim"] = 1 - logged[term.name].detach()
        if not values:
            raise Refusal(f"No term under losses.{network} is of any of these pairs: {', '.join(pairs)}.")
        logged["loss"] = torch.stack(list(values.values())).sum()
        if _are_images(images := given.get(scored, ())):
            with torch.no_grad():
                logged["psnr"] = psnr(*images)
                if "ssim" not in logged:
                    logged["ssim"] = ssim(*images)
        self.tally.add({f"{network}/{name}": value for name, value in logged.items()})
        self.updater.awaits_backward = self.updater.parts > 1 and logged["loss"].requires_grad
        return logged["loss"]

    def terms_of(self, network: str, pair: str) -> list[Term]:
        """Those that this step will compute on that pair, which need not be made if there is none."""
        self._require_declared(network, [pair])
        terms = self.network_setups[network].terms
        return [term for term in terms if term.of == pair and term.is_due(self.global_step)]

    def draws(self, part: Tensor) -> Draws:
        """Random numbers for the samples of the part being served, whichever way the batch is split."""
        first = self._places.start + self._served
        places = torch.arange(first, first + len(part), device=part.device)
        return Draws(self._seed, self._draws_step, places, batch_size=self._batch_size).within("recipe")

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

    def variant(self, step: int) -> Hashable:
        """Override it to let steps be compiled and captured. Steps of one variant must take the same
        Python branches, because a graph freezes them. None runs the step as plain Python."""
        return None

    # Lightning's own words, made to go through the tally and the updater.

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """Here, and not in a hook, because a subclass's hooks need not call `super()`."""
        vars(LightningModule)["trainer"].fset(self, trainer)
        if trainer is not None and self.on_attach:
            self.on_attach(self, trainer)

    @property
    def loggers(self) -> list[Logger]:
        """The user's own. metrics.csv and the command's wandb run get what `self.log` is given."""
        return [each for each in super().loggers if not hasattr(type(each), "comes_with_the_run")]  # type: ignore[misc]

    @property
    def logger(self) -> Logger | None:
        return next(iter(self.loggers), None)

    def validation_step(self, *_: Any, **__: Any) -> Any:
        """Override it to log metrics of your own. The standard scores are computed by a callback."""

    def on_validation_model_zero_grad(self) -> None:
        """Keeps the gradients, which a step may be accumulating."""

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # As ddp_spawn does, before the recipe has met its Trainer.
            raise Refusal(NO_LIGHTNING_DDP)
        return super().__getstate__()

    def log(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        self.tally.add({USERS + name: as_logged(name, value, options, self.device)})

    def log_dict(self, dictionary: Any, *_: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, **options)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """In the order of `comparisons`. That of a frozen network does nothing."""
        found = [
            SteppedByHand(
                self.updater, name, self.owned_optimizers.get(name) or torch.optim.SGD([{"params": []}])
            )
            for name in self.comparisons
        ]
        return found[0] if len(found) == 1 else found

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.updater.backward_to_all(loss, *args, **kwargs)

    def clip_gradients(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        clip = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
        if self.updater.pending_scaled:
            raise Refusal("After updater.backward the gradients are scaled. Set max_norm to clip them.")
        if gradient_clip_val and (
            found := [p for each in optimizer.param_groups for p in each["params"] if p.grad is not None]
        ):
            clip(found, gradient_clip_val)

    def lr_schedulers(self) -> NoReturn:
        raise Refusal(
            "A recipe has no lr_schedulers() to step. Set optim.<network>.schedule, which steps itself."
        )

    def configure_optimizers(self) -> list[Optimizer]:
        self.owned_optimizers = {
            name: setup.optimization.make_optimizer(setup.network.parameters())
            for name, setup in self.network_setups.items()
            if setup.optimization
        }
        for optimizer in self.owned_optimizers.values():
            adapt_loaded_state(optimizer)
        self.scheduled_rates = {
            name: ScheduledRates(name, self.owned_optimizers[name], setup.optimization.schedule)
            for name, setup in self.network_setups.items()
            if setup.optimization
        }
        frozen = self.network_setups.keys() - self.owned_optimizers.keys()
        self.updater = RecipeUpdater(
            self.owned_optimizers,
            frozen,
            self._after_step,
            scaler=join_trainer(self),
            max_norm=self._max_norm,
        )
        return list(self.owned_optimizers.values())

    # What the trainer uses.

    def assemble(
        self,
        setups: Mapping[str, NetworkSetup],
        *,
        accumulate: int,
        max_norm: float | Literal["auto"] | None,
        seed: int,
        batch_size: int,
        places: range,
    ) -> None:
        """Take the networks and all that trains them. Apart from `__init__`, which is a subclass's own."""
        self.network_setups = dict(setups)
        for name, setup in setups.items():
            self.add_module(name, setup.network)
        self._terms = nn.ModuleDict({name: nn.ModuleList(each.terms) for name, each in setups.items()})
        sharing = {name: each.terms for name, each in setups.items() if any(t.share for t in each.terms)}
        self._term_shares = nn.ModuleDict({name: Shares(terms) for name, terms in sharing.items()})
        averages = {
            name: MovingAverage(each.network, each.optimization.ema_decay)
            for name, each in setups.items()
            if each.optimization and each.optimization.ema_decay
        }
        self.moving_averages = dict(averages)
        # Checkpoints have the generator's under this name.
        self.average = averages.pop("generator", None)
        self._averages = nn.ModuleDict(averages)
        self._accumulate, self._max_norm, self._seed = accumulate, max_norm, seed
        self._batch_size, self._places = batch_size, places

    def results(self) -> dict[str, nn.Module]:
        """The networks to score and save. An average stands in for its network."""
        return {
            name: self.moving_averages.get(name, each).network for name, each in self.network_setups.items()
        }

    def prepare(self, step: int) -> None:
        """Set the learning rates and the random state for the batch that follows `step` finished ones."""
        for rates in self.scheduled_rates.values():
            rates.follow_schedule(step)
        self.reseed(step)

    def keep_rates_for_this_step(self) -> None:
        """Takes a rate that `on_train_batch_start` has changed as meant for this step alone."""
        for rates in self.scheduled_rates.values():
            rates.keep_for_one_step()

    def reseed(self, step: int) -> None:
        """Set all that depends on the step's number alone: the random state, and the scheduled weights."""
        for setup in self.network_setups.values():
            for term in setup.terms:
                term.follow_schedule(step)
        # Dropout and the like then depend on the step alone, so a resumed run draws the same numbers.
        seed = (self._seed * 0x9E3779B1 + self._places.start * 0x85EBCA6B + step + 1) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        self._batch_skipped.zero_()
        self._draws_step.fill_(step)

    def _require_declared(self, network: str, pairs: list[str]) -> None:
        if network not in self.comparisons:
            raise Refusal(
                f"The step names the network {network!r}, which is not in comparisons. "
                f"The nearest is {nearest(network, self.comparisons)}."
            )
        offered = (*self.comparisons[network], RECONSTRUCTION)
        for pair in pairs:
            if pair not in offered:
                raise Refusal(
                    f"The step names the pair {pair!r}, which is not in the {network}'s comparisons. "
                    f"The nearest is {nearest(pair, offered)}."
                )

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
        for name, average in self.moving_averages.items():
            if name in report.grad_norms:
                average.update(self.network_setups[name].network, report.applied)


def _are_images(pair: tuple[Tensor, ...]) -> bool:
    alike = len(pair) == 2 and pair[0].shape == pair[1].shape
    return alike and pair[0].dim() == 4 and min(pair[0].shape[-2:]) >= SSIM_WINDOW
