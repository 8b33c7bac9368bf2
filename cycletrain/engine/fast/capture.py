"""A whole step as CUDA graphs: one, or with several ranks, one on each side of every average."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from cycletrain.distributed.averaging import average_, withholding_averages
from cycletrain.engine.fast.fallback import FallbackReason, NeedsPython
from cycletrain.engine.fast.optimizers import Rates
from cycletrain.engine.internals import TorchDispatchMode, tree_leaves

Step = Callable[[], object]


class CapturedStep:
    """Graphs know only addresses, so this holds the step, and with it whatever lies at them."""

    def __init__(self, step: Step, rates: Rates) -> None:
        self._rates = rates
        self.pieces: list[torch.cuda.CUDAGraph | Tensor] = []
        """The graphs, and between them what is averaged over the ranks."""
        self.held: list[object] = [step]

    @property
    def released(self) -> bool:
        return not self.pieces

    def __call__(self) -> None:
        assert not self.released
        self._rates.follow()
        for piece in self.pieces:
            if isinstance(piece, Tensor):
                average_(piece)
            else:
                piece.replay()


class CudaGraphs:
    """Records steps that never run at the same time and keep no results, so that they can share memory.

    A step is `sealed` if it runs none of the user's Python, and so needs no `CaptureAudit`.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._rates = Rates(optimizers)
        self._recordings: list[CapturedStep] = []
        self._pool: Any = None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def warm_up(self, step: Step, *, sealed: bool) -> None:
        """Run `step` once, before its first recording. Libraries set up their workspaces per stream."""
        torch.cuda.empty_cache()  # Each stream has its own free blocks.
        audit = nullcontext() if sealed else CaptureAudit()
        with self._rates.on_device(), self._on_own_stream(), _refusing_waits(), audit:
            step()

    def record(self, step: Step, *, sealed: bool) -> CapturedStep:
        """The step's Python runs, but the device computes nothing. After an error, `release` and undo it."""
        if not self._recordings:
            self._pool = torch.cuda.graph_pool_handle()
        recording, audit, piece = CapturedStep(step, self._rates), CaptureAudit(), ExitStack()
        self._recordings.append(recording)

        def begin() -> None:
            recording.pieces.append(graph := torch.cuda.CUDAGraph())
            # NCCL's watchdog calls CUDA from its own thread, which the default mode takes for a fault.
            piece.enter_context(torch.cuda.graph(graph, self._pool, self._stream, "thread_local"))
            # PyTorch's refusal of a wait is an ordinary error. CUDA's spoils the random generator.
            piece.enter_context(_refusing_waits())
            if not sealed:
                piece.enter_context(audit)

        def cut(values: Tensor) -> None:
            piece.close()
            recording.pieces.append(values)
            begin()

        with self._rates.on_device(), self._on_own_stream(), piece, withholding_averages(cut):
            begin()
            step()
        recording.held.append(audit.borrowed)
        if audit.outlived_by_results(each for each in recording.pieces if isinstance(each, Tensor)):
            recording()  # Or what the step has kept would have no values.
            raise FallbackReason(
                "it keeps a tensor that it has made, as a cache or a list does",
                "Make that tensor once, as a buffer, and change it in place.",
            )
        return recording

    def release(self) -> None:
        """Give back the graphs' memory, which nothing else can use. It is shared, so all go together."""
        if self._recordings:
            torch.cuda.synchronize()
            for recording in self._recordings:
                recording.pieces.clear()
                recording.held.clear()
            self._recordings.clear()
            torch.cuda.empty_cache()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """And in one thread: a backward pass may end a capture, and cuDNN keeps its choices per thread."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch.cuda.synchronize()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


OWN_EXCHANGE = (
    "it exchanges values with the other ranks by itself",
    "Keep torch.distributed out of the networks and losses.",
)


class CaptureAudit(TorchDispatchMode):
    """Watches every operation, and stops at one that a graph cannot repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.borrowed: set[UntypedStorage] = set()
        """Memory from before the step. A cache that holds it today may drop it while the graph lives."""
        self._made: WeakSet[UntypedStorage] = WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A network that its author has compiled stays compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            raise NeedsPython(*OWN_EXCHANGE)
        self.borrowed.update(each for each in _storages((args, kwargs)) if each not in self._made)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor) and result.is_cpu:
            raise FallbackReason(
                "it draws random numbers on the CPU", "Draw them on the GPU, with `device=`."
            )
        self._made.update(each for each in _storages(result) if each not in self.borrowed)
        return result

    def outlived_by_results(self, apart_from: Iterable[Tensor]) -> bool:
        """Whether something still holds memory that the step made, which other graphs may write over."""
        allowed = set(_storages(list(apart_from)))
        if set(self._made) - allowed:
            gc.collect()
        return bool(set(self._made) - allowed)


def _storages(values: Any) -> list[UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_cpu]
