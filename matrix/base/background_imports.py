"""Import what the end of a command needs while it waits for its workers."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(*modules: str) -> Iterator[None]:
    """Import these modules in the background.

    Whoever imports one of them afterwards meets any fault again, and reports it.
    """
    has_ended = threading.Event()

    def import_all() -> None:
        for name in modules:
            if not has_ended.is_set():
                with contextlib.suppress(Exception):
                    importlib.import_module(name)

    thread = threading.Thread(target=import_all)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
