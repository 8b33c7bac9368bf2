"""Which device a run uses, and in what precision."""

import torch
from torch.amp import GradScaler

from cycletrain.engine.device import best_device
from cycletrain.errors import Refusal


class Hardware:
    def __init__(self, precision: str) -> None:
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

    def autocast(self) -> torch.autocast:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        # Cached weights would outlive a captured step's update.
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def loss_scale(self) -> float | None:
        return None if self.scaler is None else self.scaler.get_scale()
