"""Suppression of native libraries' output, which bypasses Python's logging."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_native_output() -> Iterator[None]:
    """Discard writes to file descriptors 1 and 2, unless MOONSHINE_EXPORT_DEBUG is set."""
    if os.environ.get("MOONSHINE_EXPORT_DEBUG"):
        yield
        return
    _flush_std_streams()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as devnull:  # noqa: PTH123
            for descriptor in saved:
                os.dup2(devnull.fileno(), descriptor)
        yield
    finally:
        _flush_std_streams()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush_std_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
