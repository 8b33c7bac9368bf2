"""The steps that speed.py times. Each runs in its own process, for as many steps as it is told."""

import contextlib
import importlib
import io
import itertools
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import kornia
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cycletrain import Doctor, Updater, accelerate
from cycletrain.cli.main import main as cycletrain
from cycletrain.data.augment import bicubic_variants
from cycletrain.data.demo import TRAINING, demo_pairs
from cycletrain.data.patches import PatchSampler
from cycletrain.data.pool import pool_in_memory
from cycletrain.engine.allocator import reusing_memory
from cycletrain.engine.device import best_device
from cycletrain.engine.fast.capture import CudaGraphs
from cycletrain.images.pixels import CHANNELS, Color
from cycletrain.losses import L1, Charbonnier, SSIMLoss
from cycletrain.networks import EDSR, RRDB, Compact, ConvDegenerator
from cycletrain.recipes import Cycle, Pair, Supervised

DEVICE = best_device()
GPU = DEVICE.type == "cuda"
SCALE = 4
# Past the capture on a GPU. On a CPU, past the compiling.
WARM_UP_STEPS = 12 if GPU else 3

Step = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    color: Color
    patch_size: int
    generator: Callable[[], nn.Module]
    degenerator: dict[str, int]
    basicsr: dict[str, Any]


_WIDE = {"width": 64, "depth": 4}
_PATCH = 48 if GPU else 32
WORKLOADS = {
    "small": Workload(
        "luma",
        _PATCH,
        lambda: Compact(1, SCALE, 32, 4),
        {"width": 32, "depth": 2},
        {"type": "SRVGGNetCompact", "num_feat": 32, "num_conv": 4},
    ),
    "compact": Workload("rgb", _PATCH, lambda: Compact(3, SCALE), _WIDE, {"type": "SRVGGNetCompact"}),
    "edsr": Workload("rgb", _PATCH, lambda: EDSR(3, SCALE), _WIDE, {"type": "EDSR", "img_range": 1.0}),
    "rrdb": Workload("rgb", 32, lambda: RRDB(3, SCALE), _WIDE, {"type": "RRDBNet"}),
}


@dataclass(frozen=True)
class Job:
    contender: str
    generator: str
    batch_size: int
    compiled: bool
    patch_size: int | None = None

    @property
    def workload(self) -> Workload:
        workload = WORKLOADS[self.generator]
        return replace(workload, patch_size=self.patch_size or workload.patch_size)


def serve(job: Job, connection: Connection) -> None:
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    # Libraries are loaded before memory is counted, the same ones for everyone.
    for name in ("cycletrain.training.run", "torch._inductor.compile_fx"):
        importlib.import_module(name)
    if job.contender == "basicsr":
        _import_basicsr()
    turns = _turns(connection, job)
    with contextlib.suppress(EOFError):
        connection.send("ready")
        connection.recv()
        next(turns)
        if job.contender in ("cycle", "supervised"):
            _train(job, turns)
        with contextlib.ExitStack() as setting:
            if job.contender == "floor":
                setting.enter_context(reusing_memory())
            elif job.contender == "watched":
                setting.enter_context(Doctor(steps=10**9, quiet=True))
            makers = {"floor": _floor, "basicsr": _basicsr, "accelerate": _accelerated}
            step = makers.get(job.contender, _port)(job)
            while True:
                step()
                next(turns)


def _turns(connection: Connection, job: Job) -> Iterator[None]:
    """Advanced after every step. It keeps the time, and waits while the others take their turn."""
    baseline = 0.0 if GPU else _status("VmRSS")
    for _ in range(WARM_UP_STEPS):
        started = _now()
        yield
    connection.send(_now() - started)
    if GPU:
        # Reserved rather than allocated, which would not count a CUDA graph's private pool.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    while True:
        steps, started = connection.recv(), _now()
        for _ in range(steps):
            yield
        seconds = _now() - started
        peak = torch.cuda.max_memory_reserved() / 1e6 if GPU else _status("VmHWM")
        connection.send((seconds, peak - baseline, _path))


def _now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _status(field: str) -> float:
    found = sys.platform == "linux" and re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


_path = ""


def _train(job: Job, turns: Iterator[None]) -> None:
    """The real command, with its data, metrics.csv and wandb. Only a hook after each batch is added."""
    said = io.StringIO()

    def after_batch(*_: Any) -> None:
        global _path
        if _path in ("", "not compiled") or GPU:
            _path = ", ".join(re.findall(r"The step is (compiled|a CUDA graph)", said.getvalue()[:5000]))
        _path = _path or "not compiled"
        next(turns)

    workload = job.workload
    # The port, and the floor of convolutions, are of the loop that `round_trip` is.
    name, recipe = ("round_trip", Cycle) if job.contender == "cycle" else ("supervised", Supervised)
    recipe.on_train_batch_end = after_batch  # type: ignore[method-assign,assignment]
    words = [f"recipe={name}", f"generator={job.generator}", f"color={workload.color}"]
    words += [f"degenerator.{key}={value}" for key, value in workload.degenerator.items()]
    words += [f"batch_size={job.batch_size}", f"patch_size={workload.patch_size}", "data.zooms=[1]"]
    words += [f"{key}=1000000" for key in ("steps", "validate_every", "checkpoint_every")]
    words += [f"compile={job.compiled}", f"precision={'fp16' if GPU else 'fp32'}", "wandb.mode=offline"]
    if job.contender == "supervised":  # L1 alone, as BasicSR is given.
        weights = {"charbonnier": 0, "dssim": 0, "identity": 1}
        words += [f"losses.generator.{term}.weight={weight}" for term, weight in weights.items()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(said):
        cycletrain(["train", f"run_dir={folder}", *words])
    sys.exit(said.getvalue())


def _batches(job: Job) -> Iterator[Pair]:
    """The others get their batches ready-made and on the device, so data costs them nothing."""
    variants = bicubic_variants(demo_pairs(TRAINING, SCALE), SCALE, [1], turn=False)
    sizes = {"scale": SCALE, "patch_size": job.workload.patch_size, "batch_size": job.batch_size}
    sampler = PatchSampler(
        pool_in_memory(variants, job.workload.color), flip=True, invert=False, seed=0, device=DEVICE, **sizes
    )
    return itertools.cycle([Pair(*sampler.batch(step)) for step in range(2)])


def _plain_networks(job: Job) -> tuple[nn.Module, nn.Module]:
    generator = job.workload.generator()
    for module in generator.modules():
        if isinstance(module, nn.PReLU):
            module.__class__ = nn.PReLU
    degenerator = ConvDegenerator(CHANNELS[job.workload.color], SCALE, **job.workload.degenerator)
    return generator.to(DEVICE), degenerator.to(DEVICE)


def _cycle_loop(job: Job, generator: nn.Module, degenerator: nn.Module, *, repeat_forward: bool) -> Step:
    optimizers = [torch.optim.Adam(network.parameters(), 2e-4) for network in (degenerator, generator)]
    scaler, batches = torch.amp.GradScaler(DEVICE.type, enabled=GPU), _batches(job)

    def own_terms(prediction: Tensor, target: Tensor) -> Tensor:
        charbonnier = ((prediction - target) ** 2 + 1e-6).sqrt().mean()
        ssim = kornia.metrics.ssim(prediction, target, 11, padding="valid").mean()
        return 0.1 * charbonnier + 0.9 * (1 - ssim) + 0.5 * F.l1_loss(prediction, target)

    def step() -> tuple[float, float]:
        lr, hr = next(batches)
        with torch.autocast(DEVICE.type, torch.float16, enabled=GPU):
            down = degenerator(hr)
            up = generator(down)
        first = own_terms(down, lr) + F.l1_loss(up, hr)
        scaler.scale(first).backward(inputs=list(degenerator.parameters()), retain_graph=True)
        with torch.autocast(DEVICE.type, torch.float16, enabled=GPU):
            up = generator(down) if repeat_forward else up
            again = degenerator(up)
        second = own_terms(up, hr) + F.l1_loss(again, lr)
        scaler.scale(second).backward(inputs=list(generator.parameters()))
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        return first.item(), second.item()

    return step


def _port(job: Job) -> Step:
    return _cycle_loop(job, *_plain_networks(job), repeat_forward=job.contender != "sharing")


def _accelerated(job: Job) -> Step:
    """The `round_trip` loop as a user would write it with the public API, on the recipe's networks."""
    degenerator = ConvDegenerator(CHANNELS[job.workload.color], SCALE, **job.workload.degenerator)
    networks = nn.ModuleDict({"generator": job.workload.generator(), "degenerator": degenerator})
    networks.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    updater = Updater(
        {name: torch.optim.Adam(each.parameters(), 2e-4, fused=True) for name, each in networks.items()},
        scaler=torch.amp.GradScaler(DEVICE.type, enabled=GPU),
        max_norm=0.1,
    )
    charbonnier, dssim, l1, batches = Charbonnier(), SSIMLoss(), L1(), _batches(job)

    def own_terms(*pair: Tensor) -> Tensor:
        return 0.1 * charbonnier(*pair) + 0.9 * dssim(*pair) + 0.5 * l1(*pair)

    def step(lr: Tensor, hr: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(DEVICE.type, torch.float16, enabled=GPU):
            down = degenerator(hr)
            up = networks["generator"](down)
            first = own_terms(down, lr) + l1(up, hr)
            updater.backward(first, "degenerator", retain_graph=True)
            second = own_terms(up, hr) + l1(degenerator(up), lr)
            updater.backward(second, "generator")
        updater.step()
        return first, second

    fast = accelerate(step, updater, compile=job.compiled)
    return lambda: fast(*next(batches))


class _Convolutions(TorchDispatchMode):
    """Notes the networks' convolutions, forward and backward. Calls of one shape share their tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[Any]]] = []
        self._tensors: dict[object, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        weight = {aten.convolution.default: 1, aten.convolution_backward.default: 2}.get(func)
        if weight is not None and args[weight].shape[-2:] == (3, 3):  # Not kornia's window.
            self.calls.append((func, [self._stand_in(*each) for each in enumerate(args)]))
        return func(*args, **(kwargs or {}))

    def _stand_in(self, place: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = torch.channels_last if value.dim() == 4 else torch.contiguous_format
        key = place, value.shape, value.dtype
        if key not in self._tensors:
            self._tensors[key] = torch.randn_like(value, memory_format=layout)
        return self._tensors[key]


def _floor(job: Job) -> Step:
    loop = _cycle_loop(job, *_plain_networks(job), repeat_forward=False)
    with _Convolutions() as seen:
        loop()

    def step() -> None:
        for function, arguments in seen.calls:
            function(*arguments)

    if not GPU:
        return step
    graphs = CudaGraphs({})
    graphs.warm_up(step, sealed=True)
    return graphs.record(step, sealed=True)


def _import_basicsr() -> Any:
    # Its last release imports a module that torchvision has since folded into another.
    functional = importlib.import_module("torchvision.transforms.functional")
    sys.modules.setdefault("torchvision.transforms.functional_tensor", functional)
    return importlib.import_module("basicsr.models")


def _basicsr(job: Job) -> Step:
    """The calls of its own training loop, on its own implementation of the network."""
    channels = CHANNELS[job.workload.color]
    options = {
        "model_type": "SRModel",
        "num_gpu": int(GPU),
        "is_train": True,
        "dist": False,
        "path": {},
        "network_g": {"num_in_ch": channels, "num_out_ch": channels, **job.workload.basicsr},
        "train": {
            "optim_g": {"type": "Adam", "lr": 2e-4},
            "scheduler": {"type": "MultiStepLR", "milestones": [10**9]},
            "pixel_opt": {"type": "L1Loss"},
        },
    }
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        model = _import_basicsr().build_model(options)
    sizes = [sum(p.numel() for p in net.parameters()) for net in (model.net_g, job.workload.generator())]
    assert sizes[0] == sizes[1], f"BasicSR's network has {sizes[0]} parameters, and ours {sizes[1]}."
    batches, counter = _batches(job), itertools.count(1)

    def step() -> None:
        (lr, hr), iteration = next(batches), next(counter)
        model.update_learning_rate(iteration)
        model.feed_data({"lq": lr, "gt": hr})
        model.optimize_parameters(iteration)

    return step
