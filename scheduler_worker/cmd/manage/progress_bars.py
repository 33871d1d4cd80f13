"""Shows the tasks of `model/progress.py` on a terminal, and leaves no trace of them afterwards."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from scheduler_worker.model import progress
from scheduler_worker.model.text import printable

# Most commands end before anything is shown, so rich is imported only when it is needed.
if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

# The bars appear once the command has printed nothing for this long.
DELAY_SECONDS = 1.0
# A task that is younger than this is left out, or its line would only flicker.
_YOUNGEST_SECONDS = 0.2


class ProgressBars(progress.Watcher):
    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal
        # Other threads log, and the timer has a thread of its own.
        self._lock = threading.Lock()
        # The bars may be shown only while this is 0.
        self._reasons_to_hide = 1
        self._timer: threading.Timer | None = None
        self._live: Live | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = progress.watcher.set(self)
        self._allow()
        try:
            yield
        finally:
            self._hide()
            progress.watcher.reset(token)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        self._hide()
        try:
            yield
        finally:
            self._allow()

    def _hide(self) -> None:
        with self._lock:
            self._reasons_to_hide += 1
            if self._timer:
                self._timer.cancel()
            if self._live:
                self._live.stop()
            self._timer = self._live = None

    def _allow(self) -> None:
        with self._lock:
            self._reasons_to_hide -= 1
            if not self._reasons_to_hide:
                self._timer = threading.Timer(DELAY_SECONDS, self._show)
                self._timer.daemon = True
                self._timer.start()

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live

        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self._live = Live(
                console=Console(file=self._terminal),
                get_renderable=self._bars,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)
            # rich hides the cursor, which would stay hidden if the command were killed.
            self._live.console.show_cursor()

    def _bars(self) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table, now = Table.grid(padding=(0, 2)), time.monotonic()
        for task in self.tasks.copy():
            if (seconds := now - task.began_at) >= _YOUNGEST_SECONDS:
                count = f"{task.done:,} of {task.total:,}" if task.total else f"{task.done:,}"
                table.add_row(
                    Text(printable(task.title)),
                    ProgressBar(task.total, task.done, width=20),
                    count if task.total or task.done else "",
                    f"{seconds // 60:.0f}:{int(seconds) % 60:02}",
                )
        return table
