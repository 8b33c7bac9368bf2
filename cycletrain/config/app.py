"""Hydra itself, set up with our configs and the user's. All of its private names that we use are here.

Not `hydra.main`, which composes twice, and shows no one the sweeper's settings before it acts on them.
"""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import ClassVar, cast

import yaml
from hydra import version
from hydra._internal.core_plugins import file_config_source
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cycletrain.config.defaults import CONF_DIR
from cycletrain.config.keys import Config
from cycletrain.config.migrations import migrate
from cycletrain.config.overrides import explain, key_of
from cycletrain.config.references import keys_named_in
from cycletrain.config.terms import displace_rivals
from cycletrain.errors import Refusal, cause_of, refuse_all
from cycletrain.patching import replaced

__all__ = ["BasicSweeper", "FileConfigSource", "Hydra", "get_args_parser", "hydra_app", "start"]
_SIGNS_OF_A_RUN = ("last.ckpt", "summary.json", "wandb.json", "generator.safetensors")


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's misses `# @package` behind a comment or Windows' byte-order mark, and fails on a comment
    beside it. Ours has the same name, or the registry in a launcher's worker would reject it."""

    referenced: ClassVar[set[str]] = set()
    """The keys that the files read so far interpolate."""
    stated: ClassVar[set[str]] = set()
    """Which of `scale` and `color` the user's own files have set, even to the default. A model that a run
    starts from supplies only those that nobody has set."""
    distrusts: ClassVar[bool] = False
    """Whether a stored config may name only what `resume` would accept. A launcher's worker composes again
    what the sweep's own process has checked."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise Refusal(f"{path} is not UTF-8. Save it in that encoding.") from error
        header = re.search(r"^[ \t]*#[ \t]*@package[ \t]+([^\s#]+)", text, re.M)
        if header and re.search(r"^(?!---)[ \t]*[^#\s]", text[: header.start()], re.M):
            raise Refusal(f"{path} has `{header[0].strip()}` below its first key. Move it to the top.")
        self.referenced.update(keys_named_in(text))
        source = f"{self.scheme()}://{self.path}"
        config = OmegaConf.load(path)
        if isinstance(config, DictConfig) and _is_stored(config, Path(self.path)):
            config = _open_stored(config, path, trust=not self.distrusts)
        if isinstance(config, DictConfig) and "losses" in config:
            displace_rivals(config)
        is_global = header[1] == "_global_" if header else path.parent == Path(self.path)
        if isinstance(config, DictConfig) and is_global and Path(self.path) != CONF_DIR:
            self.stated.update(key for key in ("scale", "color") if key in config)
        return ConfigResult(self.provider, source, config, {"package": header and header[1]})


@contextmanager
def hydra_app(folder: Path | None, name: str, overrides: Sequence[str]) -> Iterator[Hydra]:
    """With the user's own `folder`, beside any Hydra of the caller's. Its errors become refusals."""
    _check(folder)
    try:
        search = create_config_search_path(f"file://{CONF_DIR}")
    except Exception as error:
        raise Refusal(f"One of Hydra's plugins cannot be imported: {cause_of(error)}") from error
    if folder:
        search.prepend("command-line", f"file://{folder.absolute()}", SearchPathQuery(provider="schema"))
    running, base, sources = (
        GlobalHydra.instance(),
        version.VersionBase.instance(),
        SourcesRegistry.instance(),
    )
    theirs = running.hydra, base.version_base, sources.types["file"]
    running.clear()
    version.setbase("1.3")
    sources.types["file"] = FileConfigSource
    FileConfigSource.referenced.clear()
    FileConfigSource.stated.clear()
    trust = [word.partition("=")[2].lower() for word in overrides if key_of(word) == "trust"]
    try:
        with replaced(FileConfigSource, "distrusts", trust[-1:] != ["true"]):
            yield Hydra.create_main_hydra2("train", search)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise Refusal(explain(error, name)) from error
    finally:
        running.hydra, base.version_base, sources.types["file"] = theirs


def start(app: Hydra, config: DictConfig, task: TaskFunction, *, sweep: bool) -> None:
    """Run or sweep a config that has been composed already."""
    vars(app)["compose_config"] = lambda **_: config
    loud = vars(JobReturn)["return_value"]

    def quietly(job: JobReturn) -> object:
        """Hydra would print the overrides of a job that failed, ahead of our one message."""
        with redirect_stderr(io.StringIO()):
            return loud.fget(job)

    with replaced(JobReturn, "return_value", loud.getter(quietly)):
        (app.multirun if sweep else app.run)(config.hydra.job.config_name, task, [])


def _is_stored(config: DictConfig, folder: Path) -> bool:
    """By its own mark or, since that can be deleted, by the folder in which it was found."""
    is_run = (folder / "config.yaml").exists() and any(
        map(Path.exists, map(folder.joinpath, _SIGNS_OF_A_RUN))
    )
    return is_run or (folder / ".jobs").is_dir() or "format_version" in config


def _open_stored(config: DictConfig, path: Path, *, trust: bool) -> DictConfig:
    """Check and migrate a stored config, as `resume` does. It cannot trust itself, or set Hydra's keys."""
    plain = cast(Config, OmegaConf.to_container(config))
    if not trust:
        from cycletrain.config.targets import require_trust  # It imports torch, which `--cfg` does without.

        remedy = "trust=true. If it is a config of your own, keep it outside any run, without format_version"
        require_trust(plain, path, remedy)
        for key in plain.keys() & {"hydra", "defaults"}:
            raise Refusal(
                f"{path} has the key `{key}`, which can run any code. If you trust the file, add {remedy}."
            )
    if "trust" in plain:
        plain["trust"] = False
    # A few overrides that a user keeps in a run folder lack keys because they want today's defaults.
    is_whole = {"recipe", "generator", "data", "run_dir"} <= plain.keys() and "defaults" not in plain
    return OmegaConf.create(migrate(plain) if is_whole else plain)


def _check(folder: Path | None) -> None:
    if folder is None:
        return
    if not folder.is_dir():
        raise Refusal(f"The folder of configs, {folder}, does not exist.")
    problems = [
        f"{own} would be ignored, because cycletrain has a config of that name. Rename it."
        for packaged in sorted(CONF_DIR.rglob("*.yaml"))
        if (own := folder / packaged.relative_to(CONF_DIR)).is_file()
        and own.read_bytes() != packaged.read_bytes()
    ]
    refuse_all(str(folder), problems)
