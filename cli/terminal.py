"""Terminal output: progress on stderr, results on stdout, and no logs from other libraries."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ..runtime.errors import escape_controls
from ..runtime.files import format_json


def set_up_output() -> None:
    """Enable progress logs. Silence other libraries unless MOONSHINE_EXPORT_DEBUG is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Transcripts and names may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("moonshine_export")
    logger.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger.addHandler(handler)
    logger.propagate = False
    if os.environ.get("MOONSHINE_EXPORT_DEBUG"):
        return
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *_, **__: None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.setLoggerClass(_PackageOnlyLogger)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(record.getMessage())


class _PackageOnlyLogger(logging.Logger):
    """Libraries attach their own handlers and levels, so neither can be set in advance."""

    def isEnabledFor(self, level: int) -> bool:
        return self.name.startswith("moonshine_export") and super().isEnabledFor(level)


def print_json(content: Any) -> None:
    sys.stdout.buffer.write(format_json(content).encode())
    sys.stdout.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The console is wider than any table, so that no cell is truncated to the terminal width."""
    from rich import box, console, table

    rendered = table.Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        rendered.add_row(*map(escape_controls, row))
    terminal = console.Console(width=10_000, color_system=None, markup=False, emoji=False)
    with terminal.capture() as output:
        terminal.print(rendered)
    print(*map(str.rstrip, output.get().splitlines()), sep="\n")


def print_line(text: object) -> None:
    print(escape_controls(text))
