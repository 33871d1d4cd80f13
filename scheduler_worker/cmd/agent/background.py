"""Runs calls that may never return, as calls to libvirt do when it or a guest hangs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """Runs `call` on a daemon thread.

    A ThreadPoolExecutor would not do, because the process waits for its threads before it exits.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
