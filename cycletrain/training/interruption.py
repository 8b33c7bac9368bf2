"""Ctrl-C and SIGTERM, put off until the batch has ended."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """Lightning would save half a batch on Ctrl-C, and on SIGTERM save nothing and exit with status 0."""

    def __init__(self, passed_on: Callable[[], int] = lambda: 0) -> None:
        """`passed_on` gives a signal that another process has had for this one, as a sweep's does, or 0."""
        self._passed_on, self._signal = passed_on, 0
        self._handlers: dict[int, Any] = {}

    def received(self) -> int:
        """The signal's number, or 0."""
        return self._signal or self._passed_on()

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in SIGNALS}

    def stop_listening(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise SystemExit(128 + number)  # A second Ctrl-C does not wait.
        self._signal = number
