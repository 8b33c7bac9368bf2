"""The settings in which runs differ."""

from collections.abc import Sequence

from cycletrain.config.keys import Config, is_under, leaves

_NOT_SETTINGS = ("run_dir", "resume", "trust", "format_version", "wandb")
_RECIPES_OWN = ("losses", "optim", "degenerator", "noise", "critic", "networks", "calibration")
_REPEATS = {"channels": "color", "scale": "scale"}


def settings_of(config: Config) -> Config:
    """By dotted key, without those that are unset or do not bear on the training."""
    return {
        key: value
        for key, value in leaves(config).items()
        if value not in (None, {}, []) and not is_under(key, _NOT_SETTINGS)
    }


def differing(configs: Sequence[Config]) -> dict[str, list[str]]:
    """Each run's value as text, by key. A class stands for the keys that come and go with it."""
    flat = list(map(settings_of, configs))
    keys = dict.fromkeys(key for each in flat for key in each)
    varied = [key for key in keys if len({repr(each.get(key)) for each in flat}) > 1]
    classes = [key.removesuffix("._target_") for key in varied if key.endswith("._target_")]

    def follows_from_a_class(key: str) -> bool:
        # Each recipe has its own names for the pairs that its terms compare.
        if "recipe" in classes and key.startswith("losses.") and key.endswith(".of"):
            return True
        if len({repr(each[key]) for each in flat if key in each}) > 1:
            return False
        owners = [owner for owner in classes if key != f"{owner}._target_"]
        return is_under(key, [*owners, *(_RECIPES_OWN if "recipe" in classes else ())])

    def repeats_another(key: str) -> bool:
        if key == "validate_every":  # Its default follows the steps.
            return "steps" in varied
        return "." in key and _REPEATS.get(key.rpartition(".")[2]) in varied

    shown = [key for key in varied if not follows_from_a_class(key) and not repeats_another(key)]
    columns = {key.removesuffix("._target_"): [_text(key, each.get(key)) for each in flat] for key in shown}
    return dict(sorted(columns.items(), key=lambda column: (column[0] != "recipe", column[0].count("."))))


def _text(key: str, value: object) -> str:
    if value is None:
        return "-"
    if key.endswith("_target_") and str(value).startswith(("cycletrain.", "torch.")):
        return str(value).rpartition(".")[2]
    return str(value).lower() if isinstance(value, bool) else str(value)
