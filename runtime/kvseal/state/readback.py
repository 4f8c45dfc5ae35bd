"""Reads each step's answer from a GPU. That is a wait, which the model's thread must never make."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kvseal.state.device import Device, Event

log = logging.getLogger(__name__)

# The thread keeps its one task for this long after a step. A task for each would cost 50 µs a step.
LINGER_SECONDS = 0.1
Answer = TypeVar("Answer")


class Readback(Generic[Answer]):
    """Confirming a step confirms all before it, so none is read after one that failed."""

    def __init__(self, device: Device, read: Callable[[Answer], None]) -> None:
        self._read_answer = read
        self._thread, self._stream = device.threads(1, "kvseal-guard"), device.side_stream()
        self._unread: queue.SimpleQueue[tuple[int, Event, Answer]] = queue.SimpleQueue()
        self._lock, self._has_task = threading.Lock(), False
        self._progress, self._has_failed = threading.Condition(), False
        self._added = self._read = 0

    def add(self, step: int, checked: Event, answer: Answer) -> None:
        """Have an answer read on another thread and stream, once the event has passed."""
        with self._lock:
            self._added = step
            self._unread.put((step, checked, answer))
            if not self._has_task:
                self._has_task = True
                self._thread.submit(self._read_while_busy)

    def wait_for(self, step: int) -> bool:
        """Whether a step that has been added could be read. It waits for no later one."""
        step = min(step, self._added)
        with self._progress:
            self._progress.wait_for(lambda: self._read >= step or self._has_failed)
            return self._read >= step

    def _read_while_busy(self) -> None:
        while True:
            try:
                self._read_one(*self._unread.get(timeout=LINGER_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._unread.empty():
                        self._has_task = False
                        return

    def _read_one(self, step: int, checked: Event, answer: Answer) -> None:
        if self._has_failed:
            return
        try:
            checked.synchronize()
            with self._stream():
                self._read_answer(answer)
            self._read = step
        except Exception:
            # The supervisor only sees that the step is not confirmed, and stops the engine.
            log.exception("a step's check could not be read back")
            self._has_failed = True
        with self._progress:
            self._progress.notify_all()
