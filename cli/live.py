"""`transcribe --live`."""

import contextlib
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from ..runtime.audio import audio_blocks
from ..runtime.errors import UsageError, escape_controls
from ..runtime.streaming.live import LiveTranscriber, Update
from ..runtime.streaming.stream import split_into_steps
from ..runtime.transcript.results import TranscriptBuilder
from ..runtime.transcript.to_files import (
    plan_outputs,
    print_timing,
    print_warnings,
    write_transcript,
)

_READ_BYTES = 16000
_WAV_HEADER_BYTES = 12
_POLL_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def show_live(
    live: LiveTranscriber,
    audio: Path,
    output: str | None,
    output_format: str | None,
    verbose: bool,
    force: bool,
) -> None:
    """Print each final segment as a line: on stderr if `output_format` goes to stdout."""
    start_time = time.perf_counter()
    is_piped = str(audio) == "-"
    if is_piped and live.options.track is not None:
        raise UsageError("Raw samples have no tracks. Omit --track.")
    name = Path("live") if is_piped else audio
    file_format, (target,) = plan_outputs([name], output, output_format, force)
    output_stream = sys.stderr if output_format and not output else sys.stdout
    builder = TranscriptBuilder()
    is_complete = False

    with _handle_stop_signals() as stop_event:

        def handle_updates(updates: list[Update]) -> None:
            for update in updates:
                if update.passage:
                    builder.add(update.passage)
                if not _try_print_update(update, output_stream):
                    stop_event.set()

        try:
            for block in _read_stdin(stop_event) if is_piped else _read_file(live, audio):
                handle_updates(live.push(block))
                if stop_event.is_set():
                    break
            handle_updates(live.finish())
            is_complete = True
        finally:
            # After an error, write the final segments, if any: an empty run overwrites no file.
            transcript = builder.build()
            if (output or output_format) and (is_complete or transcript["text"]):
                write_transcript(transcript, file_format, target)
    print_warnings(name, transcript)
    if verbose:
        print_timing(audio, live.seconds_heard, start_time)


@contextlib.contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """The first signal sets the event, to end microphone input. A second one interrupts."""
    stop_event = threading.Event()
    received: list[int] = []

    def request_stop(signum: int, _frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(signum)
        stop_event.set()

    previous = {signum: signal.getsignal(signum) for signum in _STOP_SIGNALS}
    for signum, handler in previous.items():
        # Under nohup, SIGHUP must stay ignored.
        if signum != signal.SIGHUP or handler != signal.SIG_IGN:
            signal.signal(signum, request_stop)
    try:
        yield stop_event
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)


def _read_file(live: LiveTranscriber, audio: Path) -> Iterator[np.ndarray]:
    for block in audio_blocks(audio, live.options.track, live.options.get_language(live.model)):
        yield from split_into_steps(block)


def _read_stdin(stop_event: threading.Event) -> Iterator[np.ndarray]:
    """Yield samples, and check `stop_event` every `_POLL_SECONDS` even if the pipe stalls."""
    descriptor = sys.stdin.fileno()
    buffer = b""
    while not stop_event.is_set():
        if not select.select([descriptor], [], [], _POLL_SECONDS)[0]:
            continue
        if not (content := os.read(descriptor, _READ_BYTES)):
            return
        buffer += content
        if buffer.startswith(b"RIFF") and buffer[8:_WAV_HEADER_BYTES] == b"WAVE":
            raise UsageError(
                "Standard input must be raw 16 kHz mono s16le. Pass a WAV file by its path."
            )
        if len(buffer) >= _WAV_HEADER_BYTES:
            sample_count = len(buffer) // 2
            yield np.frombuffer(buffer, "<i2", sample_count).astype(np.float32) / 32768
            buffer = buffer[2 * sample_count :]


def _try_print_update(update: Update, output_stream: TextIO) -> bool:
    """Print `update`. Return False on an OSError, such as a closed pipe."""
    try:
        _print_partial("" if update.is_final else update.text)
        if update.is_final and update.text:
            print(escape_controls(update.text), file=output_stream, flush=True)
    except OSError:
        # Redirect to /dev/null, or Python fails again when it flushes the streams at exit.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        for stream in (output_stream, sys.stderr):
            os.dup2(null_descriptor, stream.fileno())
        return False
    return True


def _print_partial(text: str) -> None:
    if sys.stderr.isatty():
        # Half the width, since some scripts take two columns per character.
        max_length = shutil.get_terminal_size().columns // (1 if text.isascii() else 2) - 1
        print(f"\r\033[K{escape_controls(text)[-max_length:]}", end="", file=sys.stderr, flush=True)
    elif text:
        print(f"... {escape_controls(text)}", file=sys.stderr, flush=True)
