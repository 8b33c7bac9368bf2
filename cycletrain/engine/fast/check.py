"""The check that a fast step passes before it is used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cycletrain.engine.fast.agreement import (
    Outcome,
    distances,
    explained,
    finite,
    require_agreement,
    residues,
)
from cycletrain.engine.fast.capture import Step
from cycletrain.engine.fast.declining import Declined
from cycletrain.engine.fast.trials import Trials


class Check:
    """Reads `trusted`, which is `plain` or has passed this check, before the fast step takes any memory."""

    def __init__(
        self, trials: Trials, read: Callable[[Step, int], Outcome], plain: Step, trusted: Step
    ) -> None:
        self._subject, self._read, self._plain = trials.subject, read, plain
        steps = self._subject.trial_steps(trials.step, trials.admits)
        self._rounding = {at: self._distances_from_fp32(at) for at in steps}
        self._expected = {at: finite(read(trusted, at)) for at in steps}

    def judge(self, fast: Step, make_room: Callable[[], None] = lambda: None) -> None:
        errors = {}
        for at, expected in self._expected.items():
            found = self._read(fast, at)
            require_agreement(expected, found, self._rounding[at])
            errors[at] = residues(expected, found)
        if not all(errors.values()) or not self._subject.terms():
            return
        # In 16 bits, a light term moves the gradient no further than rounding. Its direction still shows.
        make_room()
        whole = {at: self._read(self._plain, at) for at in errors}
        lost = [
            name
            for name, without in self._subject.terms().items()
            if all(explained(errors[at], whole[at], self._plain_in(without(), at)) for at in errors)
        ]
        if lost:
            raise Declined(
                f"it differs from the plain step as if the loss term {' or '.join(lost)} were lost",
                "Look for code in that loss that does something else when it is traced or captured.",
            )

    def _plain_in(self, context: AbstractContextManager[None], step: int) -> Outcome:
        with context:
            return self._read(self._plain, step)

    def _distances_from_fp32(self, step: int) -> dict[str, float]:
        def measure() -> dict[str, float]:
            return distances(
                *(finite(self._plain_in(self._comparable(each), step)) for each in (False, True))
            )

        # Half a batch in fp32 fits where a whole one does in 16 bits. But a step may count on the size.
        with suppress(RuntimeError, ValueError, AssertionError), self._subject.halved():
            return measure()
        return measure()

    @contextmanager
    def _comparable(self, exact: bool) -> Iterator[None]:
        """Two steps that differ in `exact` differ by rounding alone."""
        # A GPU draws other masks in another precision.
        modules, cudnn = self._subject.modules().values(), torch.backends.cudnn
        dropouts = [each for each in modules if isinstance(each, nn.Dropout) and each.training]
        precision = _WithoutAutocast(self._subject.device.type) if exact else nullcontext()
        try:
            for dropout in dropouts:
                dropout.eval()
            with (
                cudnn.flags(cudnn.enabled, benchmark=False, allow_tf32=cudnn.allow_tf32 and not exact),
                precision,
            ):
                yield
        finally:
            for dropout in dropouts:
                dropout.train()


class _WithoutAutocast(TorchFunctionMode):
    """Also where the step turns it on by itself."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_autocast_enabled(self._device):
            return func(*args, **(kwargs or {}))
        torch.set_autocast_enabled(self._device, False)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            torch.set_autocast_enabled(self._device, True)
