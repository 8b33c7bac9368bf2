"""Saved networks: safetensors files, and finding them behind whatever a user gives as MODEL."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from cycletrain.errors import Refusal
from cycletrain.images.pixels import Color
from cycletrain.runs.checkpoint import RECORD_KEY, is_our_checkpoint, read_checkpoint
from cycletrain.runs.folder import RunFolder, replacing
from cycletrain.runs.foreign import describe_foreign
from cycletrain.runs.formats import FORMAT_VERSION, NotOurs, require_known_format
from cycletrain.runs.keys import Config
from cycletrain.runs.targets import build, require_trust

ROLES = ("generator", "degenerator", "noise", "critic")


@dataclass(frozen=True)
class SavedNetwork:
    path: Path
    role: str
    node: Config
    """What Hydra's `instantiate` builds it from."""
    scale: int
    color: Color
    state: dict[str, Tensor]

    def __post_init__(self) -> None:
        named = isinstance(self.node, dict) and isinstance(self.node.get("_target_"), str)
        if not named or self.role not in ROLES or self.scale < 1 or self.color not in get_args(Color):
            raise ValueError("not a description of a network")

    def write(self) -> None:
        with replacing(self.path) as file:
            file.write(self.encode())

    def encode(self) -> bytes:
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "role": self.role,
            "network": json.dumps(self.node),
            "scale": str(self.scale),
            "color": self.color,
        }
        # Copies, because safetensors takes neither tied nor channels-last tensors.
        state = {
            key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in self.state.items()
        }
        return safetensors.torch.save(state, metadata)

    def rebuild(self, *, trust: bool) -> nn.Module:
        if not trust:
            require_trust(self.node, self.path, "--trust")
        network = build_network(self.node, self.role)
        self.load_into(network)
        return network

    def mismatch(self, network: nn.Module) -> str | None:
        """The first reason why these weights do not fit `network`."""
        wanted = network.state_dict()
        for key in wanted | self.state:
            if key not in self.state:
                return f"it has no {key}"
            if key not in wanted:
                return f"the network has no {key}"
            if not nn.parameter.is_lazy(wanted[key]) and self.state[key].shape != wanted[key].shape:
                return f"its {key} has shape {tuple(self.state[key].shape)}, not {tuple(wanted[key].shape)}"
        return None

    def load_into(self, network: nn.Module) -> None:
        if reason := self.mismatch(network):
            raise Refusal(f"{self.path} does not fit the {self.role} ({type(network).__name__}): {reason}.")
        network.load_state_dict(self.state)


def build_network(node: Config, role: str) -> nn.Module:
    network = build(node, role)
    if not isinstance(network, nn.Module):
        raise Refusal(f"{role} ({node['_target_']}) must be a torch.nn.Module, not {type(network).__name__}.")
    return network


def read_model(path: Path, *, trust: bool = False) -> dict[str, SavedNetwork]:
    """The networks in a run folder, a weights file or a checkpoint, by role. Nothing is built yet."""
    if not path.exists():
        raise Refusal(f"{path} does not exist. A model is a run folder, a .safetensors file or a checkpoint.")
    if not path.is_dir():
        files = [path]
    elif (folder := RunFolder(path)).weights("generator").exists():
        files = [folder.weights(role) for role in ROLES if folder.weights(role).exists()]
    elif folder.checkpoint.exists():
        files = [folder.checkpoint]
    else:
        raise Refusal(
            f"{path} holds neither generator.safetensors nor last.ckpt, so it is not a trained run."
        )
    saved: list[SavedNetwork] = []
    for file in files:
        try:
            saved += _from_file(file, trust)
        except Refusal:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Refusal(f"{file} is damaged: its record of the network is incomplete ({error}).") from error
    return {network.role: network for network in saved}


def _from_file(path: Path, trust: bool) -> list[SavedNetwork]:
    suffix = path.suffix.lower()
    try:
        if suffix not in (".pth", ".pt") or is_our_checkpoint(path):
            return [_from_safetensors(path)] if suffix == ".safetensors" else _from_checkpoint(path)
    except NotOurs:
        pass
    return [SavedNetwork(path, "generator", *describe_foreign(path, trust=trust))]


def _from_safetensors(path: Path) -> SavedNetwork:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except safetensors.SafetensorError as error:
        raise Refusal(f"{path} is damaged, or is not a safetensors file: {error}.") from error
    require_known_format(metadata.get("format_version"), path)
    node = json.loads(metadata["network"])
    return SavedNetwork(path, metadata["role"], node, int(metadata["scale"]), metadata["color"], state)


def _from_checkpoint(path: Path) -> list[SavedNetwork]:
    checkpoint = read_checkpoint(path)
    config, saved = checkpoint[RECORD_KEY]["config"], []
    for role in ROLES:
        prefix = "average.network." if role == "generator" and config["ema_decay"] else f"{role}."
        state = {
            key.removeprefix(prefix): value
            for key, value in checkpoint["state_dict"].items()
            if key.startswith(prefix)
        }
        if state:
            saved.append(SavedNetwork(path, role, config[role], config["scale"], config["color"], state))
    return saved
