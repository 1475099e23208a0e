"""A progress indicator that is erased when the job ends."""

import html
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ortlab.console import SafeStream

ProgressCallback = Callable[[int, int, str], None]  # Completed steps, total steps, description.


def is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    if is_in_notebook():
        from IPython.display import display

        # The output starts and ends empty, so that a saved notebook matches a new run.
        empty = {"text/plain": ""}
        handle = display(empty, raw=True, display_id=True)

        def update_bar(done: int, total: int, description: str) -> None:
            bar = f'<progress value="{done}" max="{total}"></progress> {html.escape(description)}'
            handle.update({"text/html": bar}, raw=True)

        try:
            yield update_bar
        finally:
            handle.update(empty, raw=True)
        return

    def write_status_line(text: str) -> None:
        if (stream := SafeStream(sys.stderr)).isatty():
            stream.write(f"\r\x1b[K{text}")
            stream.flush()

    try:
        yield lambda done, total, description: write_status_line(f"{done}/{total} {description}")
    finally:
        write_status_line("")
