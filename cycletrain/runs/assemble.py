"""From settings to a recipe that is ready to train."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from cycletrain.errors import Refusal, nearest
from cycletrain.images.similarity import SSIM_WINDOW
from cycletrain.recipes import Recipe
from cycletrain.recipes.base import LOGGED_PER_NETWORK, LOGGED_PER_ROLE
from cycletrain.recipes.learner import Learner, Term
from cycletrain.runs.keys import Config
from cycletrain.runs.networks import make_network
from cycletrain.runs.settings import OptimSettings, Settings, TermSettings
from cycletrain.runs.targets import build, locate
from cycletrain.runs.weights import ROLES, SavedNetwork

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def assemble_recipe(settings: Settings, weights: Mapping[str, SavedNetwork], first_place: int = 0) -> Recipe:
    """Build every object that the config names, so that a mistake shows before anything is written."""
    recipe = build(settings.recipe, "recipe")
    roles = set(getattr(recipe, "comparisons", ()))
    if not isinstance(recipe, Recipe) or "generator" not in roles or not roles <= set(ROLES):
        raise Refusal(
            f"recipe ({settings.recipe['_target_']}) must be a subclass of cycletrain.recipes.Recipe whose "
            "comparisons name the generator, and the degenerator or critic if it trains one."
        )
    _require_room_for_ssim(settings, "degenerator" in roles)
    if weights and not roles & set(weights):
        raise Refusal(f"{settings.init_from} holds a {next(iter(weights))}, and this recipe trains none.")
    for role in ROLES:
        if role not in roles and getattr(settings.losses, role):
            raise Refusal(f"losses.{role} has terms, but this recipe trains no {role}.")

    torch.manual_seed(settings.seed)
    learners = {}
    for role, offered in recipe.comparisons.items():
        network = make_network(settings, role, weights, recipe.critic_sees)
        optim: OptimSettings | None = getattr(settings.optim, role)
        if optim is None:
            raise Refusal(f"This recipe trains a {role}, but the config has no optim.{role}.")
        learners[role] = Learner(
            network,
            _terms(getattr(settings.losses, role), role, offered),
            _optimizer_factory(optim, f"optim.{role}", network, fuse=settings.fast),
            _learning_rate(optim, f"optim.{role}.schedule", settings.steps),
        )
    recipe.assemble(
        learners,
        accumulate=settings.accumulate,
        max_norm=settings.max_norm,
        ema_decay=settings.ema_decay,
        seed=settings.seed,
        first_place=first_place,
    )
    return recipe


def _require_room_for_ssim(settings: Settings, compares_lr: bool) -> None:
    least = SSIM_WINDOW if compares_lr else math.ceil(SSIM_WINDOW / settings.scale)
    if settings.patch_size < least:
        raise Refusal(
            f"patch_size is {settings.patch_size}, but must be at least {least} for this recipe, "
            f"because SSIM needs {SSIM_WINDOW} pixels a side."
        )


def _terms(settings: Mapping[str, TermSettings], role: str, offered: tuple[str, ...]) -> list[Term]:
    key, reserved = f"losses.{role}", (*LOGGED_PER_NETWORK, *LOGGED_PER_ROLE.get(role, ()))
    if settings and not offered:
        raise Refusal(f"{key} has terms, but in this recipe that network learns from another's loss.")
    terms = []
    for name, term in settings.items():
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
        if term.weight:
            loss = build(term.loss, f"{key}.{name}.loss", **_as_function(term.loss, f"{key}.{name}.loss"))
            if not callable(loss):
                raise Refusal(f"{key}.{name}.loss must be callable, but is {type(loss).__name__}.")
            terms.append(Term(name, loss, term.weight, term.of, term.every))
    if terms and all(term.every > 1 for term in terms):
        raise Refusal(f"{key} needs a term with every=1, or most steps would have no loss.")
    if offered and not terms:
        raise Refusal(f"{key} has no term with a weight above 0, so that network would learn nothing.")
    return terms


def _as_function(node: Config, key: str) -> Config:
    """A function that cannot be called with the node's arguments alone is the loss itself, not its maker."""
    target = locate(node, key)
    if not inspect.isfunction(target):
        return {}
    try:
        inspect.signature(target).bind(**{name: node[name] for name in node if not name.startswith("_")})
    except TypeError:
        return {"_partial_": True}
    return {}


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


def _learning_rate(settings: OptimSettings, key: str, steps: int) -> Callable[[int], float]:
    schedule = build(settings.schedule, key, **_as_function(settings.schedule, key))

    def learning_rate(step: int) -> float:
        return settings.learning_rate * float(schedule(step, steps))

    try:
        learning_rate(0)
    except Exception as error:
        raise Refusal(f"{key} must map (step, steps) to a factor, but raised {error!r}.") from error
    return learning_rate
