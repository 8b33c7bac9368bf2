"""Carries over the optimisers and their schedule."""

import inspect
from collections.abc import Callable
from types import ModuleType

import torch
from torch.optim import Optimizer, lr_scheduler

from cycletrain.config.keys import Config
from cycletrain.convert.options import Options, as_number
from cycletrain.errors import Refusal, first_line

_CONSTANT = {"_target_": "cycletrain.engine.schedule.Schedule", "shape": "constant", "warmup": 0}
_SCHEDULERS = "torch.optim.lr_scheduler"


def convert_optimizer(options: Options) -> Config:
    """Return a network's learning rate and optimiser."""
    rate = options.number("lr")
    found = _find(torch.optim, options.kind(), Optimizer)
    if found is None:
        options.lose_whole("torch has no such optimiser. Adam takes its place, at the same rate.")
        return {"learning_rate": rate}
    options.skip("fused", "foreach", "capturable")
    arguments = _arguments(options, found, taken=("params", "lr", "fused", "foreach", "capturable"))
    _try(options, lambda: found([torch.zeros(1, 1)], lr=rate, **arguments))
    node = {"_target_": f"torch.optim.{found.__name__}", "_partial_": True}
    return {"learning_rate": rate, "optimizer": node | arguments}


def convert_schedule(train: Options) -> Config:
    """Return the schedule, which all the networks share."""
    schedule, rising = _scheduler(train), train.count("warmup_iter", -1, least=-1)
    if rising <= 1:
        return schedule
    warmup = {"_target_": f"{_SCHEDULERS}.LinearLR", "start_factor": 1 / rising, "total_iters": rising - 1}
    if schedule == _CONSTANT:
        return warmup
    # Their warm-up overrides the scheduler, and a chain multiplies it: the same while that is still 1.
    if min(schedule.get("milestones") or [0]) >= rising:
        return {"_target_": f"{_SCHEDULERS}.ChainedScheduler", "schedulers": [warmup, schedule]}
    train.lose("warmup_iter", "A warm-up is carried over only before the first milestone of MultiStepLR.")
    return schedule


def _scheduler(train: Options) -> Config:
    if "scheduler" not in train:
        return dict(_CONSTANT)
    options = train.section("scheduler")
    kind = options.kind().replace("multisteprestartlr", "multisteplr")
    if kind == "cosineannealingrestartlr":
        return _cosine_restarts(options)
    found = _find(lr_scheduler, kind, lr_scheduler.LRScheduler)
    if found is None or found is lr_scheduler.ReduceLROnPlateau:
        options.lose_whole("This scheduler is unknown here, so the rate is constant.")
        return dict(_CONSTANT)
    arguments = _arguments(options, found, taken=("optimizer", "last_epoch"))
    if found is lr_scheduler.MultiStepLR:
        arguments["milestones"] = [int(step) for step in options.numbers("milestones")]
    _try(options, lambda: found(torch.optim.SGD([torch.zeros(1)], lr=1), **arguments))
    return {"_target_": f"{_SCHEDULERS}.{found.__name__}", **arguments}


def _cosine_restarts(options: Options) -> Config:
    periods = options.numbers("periods")
    if not periods or min(periods) < 1:
        raise options.wrong("periods", "a list of numbers of steps")
    if len(set(periods)) > 1:
        options.lose("periods", "Every period is as long as the first.")
    if set(options.numbers("restart_weights", [1])) != {1}:
        options.lose("restart_weights", "Every period starts at the full rate.")
    node: Config = {"_target_": f"{_SCHEDULERS}.CosineAnnealingWarmRestarts", "T_0": int(periods[0])}
    return node | {"eta_min": options.number("eta_min", 0)}


def _find(module: ModuleType, kind: str, base: type) -> type | None:
    for name, value in vars(module).items():
        if name.lower() == kind and isinstance(value, type) and issubclass(value, base) and value is not base:
            return value
    return None


def _arguments(options: Options, target: type, taken: tuple[str, ...]) -> Config:
    """Those keys of the section that `target` accepts. The others stay unread, and so are reported."""
    accepted = inspect.signature(target).parameters.keys() - taken
    arguments = {
        key: _with_numbers(options.value(key)) for key in options if key in accepted and key in options
    }
    for key, value in arguments.items():
        if not all(
            isinstance(item, str | int | float) for item in (value if isinstance(value, list) else [value])
        ):
            raise options.wrong(key, "a number, a word, or a list of those")
    if "betas" in arguments:  # Adam refuses a mix of int and float.
        arguments["betas"] = [float(beta) for beta in options.numbers("betas", length=2)]
    if "gamma" in arguments:  # A scheduler would fail only once it uses it.
        arguments["gamma"] = options.number("gamma")
    return arguments


def _with_numbers(value: object) -> object:
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return value if (number := as_number(value)) is None else number


def _try(options: Options, make: Callable[[], object]) -> None:
    try:
        make()
    except Exception as error:
        raise Refusal(f"torch refuses {options.name}: {first_line(error)}") from None
