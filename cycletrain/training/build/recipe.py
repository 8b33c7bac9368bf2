"""From settings to a recipe that is ready to train."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from cycletrain.config.keys import Config
from cycletrain.config.settings import OWN_KEYS, OptimSettings, Settings
from cycletrain.config.targets import build, build_callable, locate
from cycletrain.engine.internals import tree_flatten
from cycletrain.errors import Refusal, nearest, refuse_all
from cycletrain.images.similarity import SSIM_WINDOW
from cycletrain.recipes import Recipe
from cycletrain.recipes.base.recipe import LOGGED_BY_NAME, LOGGED_PER_NETWORK
from cycletrain.recipes.base.terms import NetworkSetup, Optimization, Term
from cycletrain.training.build.networks import make_network
from cycletrain.training.build.plugins import refuse_uncalled_hooks
from cycletrain.training.build.scheduler import is_scheduler, scheduler_table
from cycletrain.training.build.start import Start

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# What `assemble` and `configure_optimizers` give a recipe.
_TAKEN = ("network_setups", "moving_averages", "owned_optimizers", "scheduled_rates", "average", "updater")


def assemble_recipe(start: Start, places: range | None = None) -> Recipe:
    """Build every object that the config names, so that a mistake shows before anything is written."""
    settings = start.settings
    torch.manual_seed(settings.seed)
    recipe = build(settings.recipe, "recipe")
    if not isinstance(recipe, Recipe) or not _declares_its_networks(recipe):
        raise Refusal(
            f"recipe ({settings.recipe['_target_']}) must be a subclass of cycletrain.recipes.Recipe whose "
            "comparisons name each network that it trains, as in {'generator': ('reconstruction',)}."
        )
    refuse_uncalled_hooks(recipe)
    names = list(dict.fromkeys([*recipe.comparisons, *settings.networks, *settings.freeze]))
    refuse_all("The config", _conflicts(start, recipe, names))
    if settings.data.dataset is None:
        _require_room_for_ssim(settings, "degenerator" in recipe.comparisons)

    torch.manual_seed(settings.seed)
    setups = {}
    for name in names:
        learns = name in recipe.comparisons and name not in settings.freeze
        network = make_network(start, name, recipe.critic_sees, learns=learns)
        terms = _terms(settings, name, tuple(recipe.comparisons.get(name, ())), learns)
        setups[name] = NetworkSetup(
            network, terms, _optimization(settings, name, network) if learns else None
        )
    recipe.assemble(
        setups,
        accumulate=settings.accumulate,
        max_norm=settings.max_norm,
        seed=settings.seed,
        batch_size=settings.batch_size,
        places=places or range(settings.batch_size),
    )
    return recipe


def untrained_parts(recipe: Recipe) -> list[str]:
    """A message for each. A module in eval mode is taken to be frozen on purpose."""
    known = {each for setup in recipe.network_setups.values() for each in setup.network.parameters()}
    # Lists and dicts too, whose modules torch does not register.
    held = {name: each for name, each in vars(recipe).items() if name not in ("_modules", "_parameters")}
    held |= {name: each for name, each in recipe.named_children() if name != "_terms"}
    held |= dict(recipe.named_parameters(recurse=False))

    def is_untrained(part: object) -> bool:
        return any(weight.requires_grad and weight not in known for weight in _weights_in(part))

    problems = [
        f"self.{name} of {type(recipe).__name__} has weights that nothing trains. Name it as "
        f"networks.{name} in the config and in comparisons, or freeze it with requires_grad_(False)."
        for name, part in held.items()
        if is_untrained(part)
    ]
    return problems + [
        f"losses.{network}.{term.name}.loss has weights that nothing trains. If they are fixed, as a "
        "pretrained network's are, call requires_grad_(False) and eval() on them. To learn them, name their "
        "module under `networks` and in a recipe's comparisons, and call it in the step."
        for network, setup in recipe.network_setups.items()
        for term in setup.terms
        # A loss may also be a plain object, or a function with arguments.
        if is_untrained(term.loss if isinstance(term.loss, nn.Module) else _attributes_of(term.loss))
    ]


def _attributes_of(loss: object) -> list[object]:
    return [getattr(loss, name, None) for name in ("__dict__", "args", "keywords", "__self__")]


def _weights_in(part: object) -> Iterator[nn.Parameter]:
    for leaf in tree_flatten(part)[0]:
        if isinstance(leaf, nn.Parameter):
            yield leaf
        elif isinstance(leaf, nn.Module) and leaf.training:
            yield from leaf.parameters(recurse=False)
            yield from _weights_in(list(leaf.children()))


def _declares_its_networks(recipe: Recipe) -> bool:
    declared = getattr(recipe, "comparisons", None)
    if not isinstance(declared, Mapping) or not declared:
        return False
    return all(isinstance(name, str) and not isinstance(pairs, str) for name, pairs in declared.items())


def _conflicts(start: Start, recipe: Recipe, names: list[str]) -> list[str]:
    settings, trained, problems = start.settings, recipe.comparisons, []
    if start.inherited and not start.inherited.keys() & set(names):
        problems.append(
            f"{settings.init_from} holds a {next(iter(start.inherited))}, and this recipe trains none."
        )
    for name, terms in settings.losses.items():
        if terms and name not in trained:
            problems.append(
                f"losses.{name} has terms, but this recipe trains no {name}. Drop them with '~losses.{name}'."
            )
    for name in settings.optim.keys() - {*trained, *OWN_KEYS}:
        problems.append(
            f"optim.{name} is set, but that network is not in the recipe's comparisons, so it is frozen."
        )
    for name in settings.freeze:
        if name not in trained and settings.network(name) is None:
            problems.append(
                f"freeze names {name!r}, which is no network of this run. The nearest is "
                f"{nearest(name, trained)}."
            )
    for name in settings.weights.keys() - set(names):
        problems.append(
            f"weights.{name} is for no network of this run. The nearest is {nearest(name, names)}."
        )
    for name in names:
        if name in _TAKEN or hasattr(recipe, name):
            problems.append(
                f"The network {name!r} would replace self.{name} of {type(recipe).__name__}. The "
                "config builds the networks, so remove that attribute, or choose another name."
            )
    if not trained.keys() - set(settings.freeze):
        problems.append("freeze names every network that the recipe trains, so nothing would learn.")
    if settings.ema_decay and "generator" not in trained:
        problems.append(
            "ema_decay is the generator's, and this recipe trains none. Set optim.<network>.ema_decay."
        )
    return problems


def _optimization(settings: Settings, name: str, network: nn.Module) -> Optimization:
    optim = settings.optim.get(name) or OptimSettings()
    factory = _optimizer_factory(optim, f"optim.{name}", network, fuse=settings.fast)
    node, key = optim.schedule, f"optim.{name}.schedule"
    return Optimization(
        factory,
        scheduler_table(node, key, factory(network.parameters()), settings.steps)
        if is_scheduler(node, key)
        else _schedule(node, key, settings.steps),
        settings.average_of(name),
    )


def _require_room_for_ssim(settings: Settings, compares_lr: bool) -> None:
    least = SSIM_WINDOW if compares_lr else math.ceil(SSIM_WINDOW / settings.scale)
    if settings.patch_size < least:
        raise Refusal(
            f"patch_size is {settings.patch_size}, but must be at least {least} for this recipe, "
            f"because SSIM needs {SSIM_WINDOW} pixels a side."
        )


def _terms(settings: Settings, network: str, offered: tuple[str, ...], learns: bool) -> list[Term]:
    key, reserved = f"losses.{network}", (*LOGGED_PER_NETWORK, *LOGGED_BY_NAME.get(network, ()))
    asked = settings.losses.get(network, {})
    if asked and not offered:
        raise Refusal(f"{key} has terms, but in this recipe that network learns from another's loss.")
    terms = []
    for name, term in asked.items():
        if name in reserved or not name.isidentifier():
            raise Refusal(
                f"{key}.{name} needs another name: one made of letters, digits and underscores, and not "
                f"{', '.join(reserved)}, which are logged beside the terms."
            )
        if term.of not in offered:
            raise Refusal(
                f"{key}.{name}.of is {term.of!r}, but this recipe offers {', '.join(offered)}. "
                f"The nearest is {nearest(term.of, offered)}."
            )
        # Left out rather than multiplied by zero, which would cost time and still let NaN through.
        if term.share and not learns:
            raise Refusal(f"{key}.{name} has a share of a frozen network's gradient. Give it a weight.")
        if term.weight or term.share:
            loss = build_callable(term.loss, f"{key}.{name}.loss")
            if isinstance(term.weight, dict):
                weight, schedule = 1.0, _schedule(term.weight, f"{key}.{name}.weight", settings.steps)
            else:
                weight, schedule = term.weight or 1.0, None
            terms.append(Term(name, loss, weight, term.of, term.every, term.share, schedule))
    if terms and all(term.every > 1 for term in terms):
        raise Refusal(f"{key} needs a term with every=1, or most steps would have no loss.")
    if offered and learns and not terms:
        raise Refusal(
            f"{key} has no term with a weight above 0, so that network would learn nothing. If the step "
            f"computes a loss of its own, write {network!r}: () in the recipe's comparisons."
        )
    return terms


def _optimizer_factory(
    settings: OptimSettings, key: str, network: nn.Module, *, fuse: bool
) -> Callable[[Iterable[nn.Parameter]], Optimizer]:
    node = settings.optimizer
    if "lr" in node:
        raise Refusal(f"{key}.optimizer.lr would be overridden by the schedule. Set {key}.learning_rate.")
    fuse &= locate(node, f"{key}.optimizer") in _FUSED and not {"fused", "foreach"} & set(node)
    factory = partial(
        build(node, f"{key}.optimizer", _partial_=True),
        lr=settings.learning_rate,
        **({"fused": True} if fuse else {}),
    )
    try:
        inspect.signature(factory(network.parameters()).step).bind()
    except Exception as error:
        raise Refusal(f"{key}.optimizer ({node['_target_']}) cannot be used: {error}") from error
    return factory


def _schedule(node: Config, key: str, steps: int) -> Callable[[int], float]:
    schedule = build_callable(node, key)

    def value_at(step: int) -> float:
        try:
            value = float(schedule(step, steps))
        except Exception as error:
            raise Refusal(f"{key} must map (step, steps) to a number, but raised {error!r}.") from error
        if not 0 <= value < math.inf:
            raise Refusal(f"{key} gives {value} at step {step}, but must be finite, and not below 0.")
        return value

    value_at(0)
    return value_at
