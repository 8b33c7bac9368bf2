"""The run folder: its files, its lock, and writes that never leave half a file."""

import itertools
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import yaml
from filelock import FileLock, Timeout

from cycletrain.errors import Refusal
from cycletrain.runs.formats import require_known_format
from cycletrain.runs.keys import Config

_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def previous_checkpoint(self) -> Path:
        return self.path / "previous.ckpt"

    @property
    def best(self) -> "RunFolder":
        """It holds only weights and their summary."""
        return RunFolder(self.path / "best")

    @property
    def kernel(self) -> Path:
        return self.path / "kernel.png"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def weights(self, network: str) -> Path:
        return self.path / f"{network}.safetensors"

    def read_config(self) -> Config:
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except (FileNotFoundError, NotADirectoryError) as error:
            reason = "it has no config.yaml" if self.path.exists() else "it does not exist"
            raise Refusal(f"{self.path} is not a run folder: {reason}.") from error
        except yaml.YAMLError as error:
            raise Refusal(f"{self.config} is not valid YAML: {error}") from error
        require_known_format(config.get("format_version") if isinstance(config, dict) else None, self.config)
        return config

    def write_config(self, config: Config) -> None:
        with replacing(self.config) as file:
            file.write(yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())

    def make(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def require_idle(self) -> None:
        if (self.path / _LOCK).exists() and os.access(self.path / _LOCK, os.W_OK):
            with self.locked():
                pass

    def require_unused(self) -> None:
        if self.config.exists():
            raise Refusal(
                f"{self.path} already holds a run, and runs are never overwritten. "
                f"Choose another run_dir, or continue it with resume={self.path}."
            )
        if self.path.exists() and (
            not self.path.is_dir() or any(not entry.name.startswith(".") for entry in self.path.iterdir())
        ):
            raise Refusal(f"{self.path} exists and is not an empty folder. Choose another run_dir.")

    def reserve_nearby(self) -> "RunFolder":
        """Make this folder, or the first of name-2, name-3... that no one else has."""
        for number in itertools.count(1):
            path = self.path if number == 1 else self.path.with_name(f"{self.path.name}-{number}")
            if not path.exists():
                with writing(path), suppress(FileExistsError):
                    path.mkdir(parents=True)
                    return RunFolder(path)
        raise AssertionError("unreachable")

    def copy_from(self, other: "RunFolder") -> None:
        """Take the metrics and best weights of `other`. Its wandb run stays its own."""
        for source in (other.metrics, *other.best.path.glob("*.safetensors"), other.best.summary):
            if source.exists():
                target = self.path / source.relative_to(other.path)
                RunFolder(target.parent).make()
                with source.open("rb") as original, replacing(target) as copy:
                    shutil.copyfileobj(original, copy)

    def discard(self) -> None:
        """Remove what a new run wrote before its first step, so that the name can be used again."""
        shutil.rmtree(self.path / "wandb", ignore_errors=True)
        for path in (self.config, self.metrics, self.path / _LOCK):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when the process ends, however it ends."""
        self.make()
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            with writing(self.path):
                # Opened first, because filelock takes a file that it may not write for one that is held.
                (self.path / _LOCK).open("ab").close()
            lock.acquire()
        except Timeout as error:
            raise Refusal(f"Another process is training in {self.path}. Stop it first.") from error
        try:
            yield
        finally:
            lock.release()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kept = " Its earlier version is whole." if path.is_file() else ""
        raise Refusal(f"{path} cannot be written: {error.strerror}.{kept}") from error


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only when whole. The file that was there becomes `keep_as`."""
    # Not named after the target, whose own name may be as long as names can be.
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_as is not None and path.exists():
                keep_as.unlink(missing_ok=True)
                try:
                    keep_as.hardlink_to(path)  # So that `path` exists at every moment.
                except OSError:
                    path.replace(keep_as)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
