"""The keys of a run's config and the values they may take.

The check follows composition, because Hydra's own schemas let `+misspelt.key=1` through.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cycletrain.errors import nearest, refuse_all
from cycletrain.runs.formats import FORMAT_VERSION
from cycletrain.runs.keys import Config, leaves


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _absolute(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("should be a path")
    return str(Path(str(value)).expanduser().absolute())


def _has_target(value: object) -> object:
    if not isinstance(value, Mapping) or not isinstance(value.get("_target_"), str):
        raise ValueError("should name a class by _target_")
    return value


Scale = Literal[2, 3, 4, 8]
SCALES: tuple[int, ...] = get_args(Scale)
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Location = Annotated[str, BeforeValidator(_absolute)]
Locations = Annotated[list[Location], Field(min_length=1)]
Target = Annotated[Config, BeforeValidator(_has_target)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class DataSettings(_Section):
    hr: Location | Locations | None
    lr: Location | Locations | None
    extra_hr: Location | Locations | None = None
    val_hr: Location | None
    val_lr: Location | None
    flip: Literal["auto", True, False]
    invert: bool = False
    overfit: bool = False
    memory_gb: Annotated[Number, Field(ge=0)] = 1.0
    cache_dir: Location | None = None
    zooms: Literal["auto"] | Annotated[list[Annotated[Number, Field(gt=0, le=1)]], Field(min_length=1)]


class TermSettings(_Section):
    weight: Annotated[Number, Field(ge=0)] = 1.0
    every: Count = 1
    of: str = "reconstruction"
    loss: Target


class OptimSettings(_Section):
    learning_rate: Annotated[Number, Field(ge=0)]
    optimizer: Target
    schedule: Target


class PerNetworkOptim(_Section):
    generator: OptimSettings
    degenerator: OptimSettings
    noise: OptimSettings | None = None
    critic: OptimSettings | None = None


class PerNetworkLosses(_Section):
    generator: dict[str, TermSettings]
    degenerator: dict[str, TermSettings] = {}
    noise: dict[str, TermSettings] = {}
    critic: dict[str, TermSettings] = {}


class WandbSettings(_Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]


class Settings(_Section):
    format_version: Literal[1] = FORMAT_VERSION
    recipe: Target
    generator: Target
    degenerator: Target | None = None
    noise: Target | None = None
    critic: Target | None = None
    degradation: Target | None = None
    losses: PerNetworkLosses
    optim: PerNetworkOptim
    max_norm: Annotated[Number, Field(gt=0)] | None
    ema_decay: Annotated[Number, Field(ge=0, lt=1)] | None
    data: DataSettings
    scale: Scale
    color: Literal["luma", "rgb"]
    steps: Count
    batch_size: Count
    patch_size: Count
    accumulate: Count
    seed: Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**32)]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    devices: Count
    fast: bool = True
    compile: Literal["auto", True, False] = "auto"
    log_every: Count
    gradients_every: Count | None = 500
    validate_every: Count
    checkpoint_every: Count
    run_dir: Location
    resume: Location | None
    init_from: Location | None
    trust: bool
    wandb: WandbSettings


def check_settings(config: Config) -> Settings:
    """Refuse, in one message, every unknown key and impossible value."""
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        refuse_all("The config", _explain(error, config))
        raise
    refuse_all("The config", _conflicts(settings))
    return settings


def as_list(folders: str | list[str] | None) -> list[str]:
    return [folders] if isinstance(folders, str) else folders or []


def unknown_key(key: str, valid: list[str]) -> str:
    return f"Unknown key {key}. The nearest valid key is {nearest(key, valid)}."


def _explain(error: ValidationError, config: Config) -> list[str]:
    unknown: list[str] = []
    reasons: dict[str, list[str]] = {}
    found: Config = {}
    for fault in error.errors():
        key, value = _locate(fault["loc"], config)
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            unknown += leaves({key: value})
        elif fault["type"] == "missing":
            reasons[f"{key}.{fault['loc'][-1]}".lstrip(".")] = []
        else:
            found[key] = value
            reason = fault["msg"].removeprefix("Value error, ")
            reasons.setdefault(key, []).append(
                reason[reason.find("should") :] if "should" in reason else reason
            )

    # A loss term that has no loss is most often a misspelling of one that has.
    strays = [key.removesuffix(".loss") for key in reasons if key.endswith(".loss") and key not in found]
    valid = [key for key in leaves(config) if key not in unknown and not key.startswith(tuple(strays))]
    terms = [key.partition(".loss.")[0] for key in valid if ".loss." in key]
    problems = [unknown_key(key, [*valid, *Settings.model_fields, "experiment"]) for key in unknown]
    for key, why in reasons.items():
        if why:
            problems.append(f"{key} is {found[key]!r}, but {', or '.join(dict.fromkeys(why))}.")
        elif key.endswith(".loss") and terms:
            problems.append(
                f"{unknown_key(key.removesuffix('.loss'), terms)} A new term needs a loss._target_."
            )
        else:
            problems.append(f"{key} is missing.")
    return problems


def _locate(location: tuple[int | str, ...], config: Config) -> tuple[str, Any]:
    """The key and value that an error is about. Its location also names union members, which are no keys."""
    parts: list[str] = []
    value: Any = config
    for part in location:
        if not isinstance(value, Mapping) or part not in value:
            break
        parts.append(str(part))
        value = value[part]
    return ".".join(parts), value


def _conflicts(settings: Settings) -> list[str]:
    data, problems = settings.data, []
    if settings.batch_size % settings.accumulate:
        problems.append(
            f"accumulate is {settings.accumulate}, but must divide batch_size ({settings.batch_size}), "
            "which is the whole batch."
        )
    elif settings.batch_size % (settings.devices * settings.accumulate):
        problems.append(
            f"devices is {settings.devices} and accumulate is {settings.accumulate}, but their product must "
            f"divide batch_size ({settings.batch_size}), which is the total over all devices."
        )
    if data.lr and not data.hr:
        problems.append("data.lr is set, but data.hr is not. Name the HR folder that it pairs with.")
    if data.lr and settings.degradation:
        problems.append("degradation makes LR from HR, but data.lr supplies it. Give one of them.")
    if settings.compile is True and not settings.fast:
        problems.append("compile is true, but fast is false, which turns compiling off too.")
    if data.val_lr and not data.val_hr:
        problems.append("data.val_lr is set, but data.val_hr is not. Name the HR folder that it pairs with.")
    return problems
