"""User-facing errors and messages."""

import contextlib
import importlib.util
import logging
import signal
import sys
from collections.abc import Iterator


class MoonshineError(Exception):
    """A problem the user can fix. The message names the cause and the next step."""


class UsageError(MoonshineError):
    """An invalid option value or combination of options."""


def require_devices_extra(purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise MoonshineError(
            f"{purpose} needs {missing[0]}, from the `devices` extra. "
            "Run `make setup`, or `pip install '.[devices]'` in the project directory."
        )


def notify(message: str) -> None:
    """Log `message` as a warning, which goes to stderr unless logging is configured otherwise."""
    logging.getLogger("moonshine_export").warning(escape_controls(message))


def escape_controls(value: object) -> str:
    """Escape control characters, so that untrusted text cannot inject terminal sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def print_message(message: object, end: str = "\n") -> None:
    print(escape_controls(message), end=end, file=sys.stderr)


def format_timestamp(seconds: float) -> str:
    """Format `seconds` as 1:02.5 or 1:01:02.5."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    start = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else f"{minutes}"
    return f"{start}:{tenths / 10:04.1f}"


def get_first_line(error: BaseException) -> str:
    """Return the truncated first line of a library's `error`, for quoting in a MoonshineError."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def describe_error(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    path_suffix = f": {error.filename}" if error.filename else ""
    # An OSError without an errno prints as "[Errno None] None" once it has a file name.
    cause = error.strerror or get_first_line(Exception(*error.args))
    return f"{cause}{path_suffix}. Check the path, its permissions and the free disk space."


@contextlib.contextmanager
def name_write_errors(filename: object) -> Iterator[None]:
    """Set `filename` on an OSError that has none, such as ENOSPC."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(filename)
        raise


@contextlib.contextmanager
def report_errors() -> Iterator[None]:
    """Convert expected exceptions to a message and an exit status, without a traceback."""
    # By default these signals terminate the process without removing its temporary files.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    except BrokenPipeError:
        sys.exit(1)
    except (MoonshineError, OSError) as error:
        print_message(f"error: {describe_error(error)}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
