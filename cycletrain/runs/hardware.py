"""Which device a run uses, and in what precision."""

from typing import Literal

import torch
from torch.amp import GradScaler

from cycletrain.engine.capture import CudaGraphs
from cycletrain.errors import Refusal
from cycletrain.evaluation.protocol import best_device
from cycletrain.recipes.upgrades import FastPath


class Hardware:
    def __init__(self, precision: str, *, fast: bool = True, alone: bool = True) -> None:
        self.fast = fast
        self.device = best_device()
        gpu = self.device.type == "cuda"
        self.name = torch.cuda.get_device_name(self.device) if gpu else "cpu"
        has_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "auto":
            precision = "bf16" if has_bf16 else "fp16" if gpu else "fp32"
        elif precision == "bf16" and gpu and not has_bf16:
            raise Refusal(f"precision is bf16, which {self.name} does not support. Use fp16.")
        self.precision = precision
        self.scaler = GradScaler(self.device.type) if precision == "fp16" else None
        # A capture that failed on one rank alone would leave the others waiting inside a collective.
        self.capture = CudaGraphs() if gpu and alone else None

    def autocast(self) -> torch.autocast:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        # Cached weights would outlive a captured step's update.
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def fast_path(self, steps: int, compile: Literal["auto", True, False]) -> FastPath | None:
        # A compiler keeps fp32 between operations where eager code rounds, and a GPU's fp32 is TF32.
        tolerance = 0.02 if self.precision == "fp32" else 0.15
        return FastPath(steps, compile, self.capture, tolerance) if self.fast else None

    def loss_scale(self) -> float | None:
        return None if self.scaler is None else self.scaler.get_scale()
