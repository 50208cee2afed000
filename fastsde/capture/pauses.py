"""Process-wide machinery that would run other people's code in the middle of a watched call."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import torch


class Pause:
    """In force while any thread holds it. `begin` gives the function that ends it."""

    def __init__(self, begin: Callable[[], Callable[[], Any]]) -> None:
        self._begin, self._lock, self._holders = begin, threading.Lock(), 0

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                self._end = self._begin()
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._end()


def _stop_collecting() -> Callable[[], Any]:
    end = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    return end


def _stop_compiling() -> Callable[[], Any]:
    stance = torch.compiler.set_stance("force_eager")
    return lambda: stance.__exit__(None, None, None)


COLLECTOR, COMPILER = Pause(_stop_collecting), Pause(_stop_compiling)
