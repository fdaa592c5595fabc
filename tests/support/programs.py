"""Running the command line, and locating the optional external test data."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
SHARED = PROJECT.parent / "shared"
UV = PROJECT / ".uv/bin/uv"
PROGRAM = [sys.executable, "-m", "moonshine_export"]

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="../shared, with real speech, is absent"
)


def run(*arguments, status=0, env=None, program=PROGRAM, stdin=b"", **options):
    """Run a command, require its exit status and no traceback, and return the result."""
    result = subprocess.run(
        [*map(str, program), *map(str, arguments)],
        capture_output=True,
        input=stdin,
        env=os.environ | (env or {}),
        **options,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert status is None or result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def flip_byte(path, index=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if index is None else index] ^= 1
    path.write_bytes(content)


def find_files_with_local_paths(directory):
    prefixes = (tempfile.gettempdir(), Path.home(), PROJECT, sys.prefix)
    markers = [f"{prefix}{os.sep}".encode() for prefix in prefixes] + [
        b"site-packages",
        b"layers.py",
    ]
    contents = ((path, path.read_bytes()) for path in directory.rglob("*") if path.is_file())
    return [path for path, content in contents if any(marker in content for marker in markers)]


def format_failures(report):
    return "\n".join(f"{check.name}: {check.note}" for check in report.failures)


def read_card_program(directory, language):
    """Return the one `language` code block of the model card in `directory`."""
    (program,) = read_code_blocks(directory / "README.md", language)
    return program


def read_code_blocks(page, language):
    """Return the code blocks of `language` in the Markdown file `page`."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
