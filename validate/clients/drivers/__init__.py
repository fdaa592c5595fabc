"""Real clients, each run by a small program in a subprocess.

A program gets a JSON request and then 16 kHz mono 16-bit WAV files. For each file it prints a line
of JSON with `text`, `seconds` and, if requested, `words`.
"""

import functools
import importlib.metadata
import json
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ....runtime.errors import MoonshineError
from ....runtime.files import read_json
from ....runtime.targets import Target

_NODE_VERSION = 26


class ClientError(MoonshineError):
    """A client rejected the files, crashed or timed out."""


@dataclass(frozen=True)
class Request:
    """`size` is such as "base" or "tiny_streaming". The last four fields are for Moonshine's SDK.

    `whole` disables its VAD segmentation, `live` streams 0.5 s chunks, and `options` are passed
    through unchanged.
    """

    folder: Path
    size: str
    tokens_per_second: float
    threads: int = 1
    word_times: bool = False
    whole: bool = False
    live: bool = False
    options: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Driver:
    """`program` names a loader in python_clients.py or, for an npm package, an .mjs script."""

    name: str
    package: str
    program: str
    # Moonshine's SDK runs its own VAD, and returns word timestamps.
    is_sdk: bool = False
    # Whether it hard-codes the dimensions of Base and Tiny, and supports no others.
    has_fixed_sizes: bool = False

    @property
    def is_web(self) -> bool:
        return self.program.endswith(".mjs")

    @property
    def missing_reason(self) -> str:
        """Why the client cannot be run when `get_version` is None, and what to install."""
        command = "npm install" if self.is_web else "pip install"
        hint = f"run `make setup-clients`, or `{command} {self.package}`"
        if self.is_web and not find_node():
            return f"{self.name} needs Node {_NODE_VERSION} on the PATH; install it and {hint}"
        return f"{self.name} is not installed; {hint}"

    def get_version(self) -> str | None:
        """Return the installed version, or None if the client cannot be run here."""
        if self.is_web:
            directory = _find_npm_package(self.package)
            if not (directory and find_node()):
                return None
            return str(read_json(directory / "package.json").get("version"))
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            return None

    def build_command(self, request: Request) -> list[str]:
        """Return the command line, to which the caller appends the audio paths."""
        fields = asdict(request) | {
            "folder": str(request.folder.absolute()),
            "client": self.program,
        }
        if not self.is_web:
            return [sys.executable, "-P", "-m", f"{__name__}.python_clients", json.dumps(fields)]
        fields["package"] = str(_find_npm_package(self.package))
        return [f"{find_node()}", str(Path(__file__).with_name(self.program)), json.dumps(fields)]

    def run(self, request: Request, audio: Sequence[Path], timeout: float) -> list[dict[str, Any]]:
        return self.run_with_log(request, audio, timeout)[0]

    def run_with_log(
        self, request: Request, audio: Sequence[Path], timeout: float
    ) -> tuple[list[dict[str, Any]], str]:
        try:
            process = subprocess.run(
                [*self.build_command(request), *audio],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as error:
            raise ClientError(f"{self.name} timed out after {timeout:g} s") from error
        if process.returncode < 0:
            signal_name = signal.strsignal(-process.returncode)
            raise ClientError(
                f"{self.name} crashed ({signal_name}){_format_log_tail(process.stderr)}"
            )
        results = [json.loads(line) for line in process.stdout.split("\n") if line.startswith('{"')]
        # sherpa-onnx only logs a model's failure, and returns empty text.
        if process.returncode or len(results) != len(audio) or "Caught exception" in process.stderr:
            raise ClientError(f"{self.name} failed{_format_log_tail(process.stderr)}")
        return results, process.stderr


DRIVERS = (
    Driver("moonshine-voice", "moonshine-voice", "voice", True, True),
    Driver("Moonshine WASM", "@moonshine-ai/moonshine-wasm", "wasm.mjs", True, True),
    Driver("sherpa-onnx", "sherpa-onnx", "sherpa"),
    Driver("transformers.js", "@huggingface/transformers", "transformers.mjs"),
    Driver("useful-moonshine-onnx", "useful-moonshine-onnx", "useful", has_fixed_sizes=True),
)


def get_drivers(target: Target) -> list[Driver]:
    return [driver for driver in DRIVERS if driver.package in target.drivers]


def find_node() -> str | None:
    """Return the system's Node, unless it is older than the version that the drivers require."""
    path = shutil.which("node")
    return path if path and _get_major_version(path) >= _NODE_VERSION else None


@functools.cache
def _get_major_version(node_path: str) -> int:
    output = subprocess.run([node_path, "--version"], capture_output=True, text=True).stdout
    major = output.removeprefix("v").partition(".")[0]
    return int(major) if major.isdigit() else 0


def _find_npm_package(name: str) -> Path | None:
    """Search the working directory first, since the user will ship that version."""
    directories = (root / "node_modules" / name for root in (Path.cwd(), Path(sys.prefix)))
    return next((path for path in directories if (path / "package.json").is_file()), None)


def _format_log_tail(stderr: str) -> str:
    """Moonshine's SDK raises "Unknown error", having logged the cause a few lines earlier."""
    lines = [" ".join(line.split())[-200:] for line in stderr.splitlines() if line.strip()]
    return f": {' | '.join(lines[-3:])}" if lines else ""
