"""Ctrl-C and SIGTERM, put off until the batch has ended."""

import signal
import threading
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """Lightning would save half a batch on Ctrl-C, and on SIGTERM save nothing and exit with status 0."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._handlers: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def stop_listening(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise SystemExit(128 + number)  # A second Ctrl-C does not wait.
        self.signal = number
