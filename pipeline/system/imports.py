"""torch and transformers make half a million objects that live for good. Keep the garbage collector off them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_owns_process = False


def claim_process() -> None:
    """Declare this process a command or a worker, in which nothing of the user's exists before our imports."""
    global _owns_process
    _owns_process = True


@contextmanager
def importing() -> Iterator[None]:
    """Pause the collector, which saves a quarter of an import. In a claimed process, freeze what was made, too."""
    global _owns_process
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _owns_process:
            gc.freeze()
            _owns_process = False  # once, or what an earlier run left behind would never be freed
        if was_enabled:
            gc.enable()
