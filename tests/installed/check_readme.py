"""The README's commands and its program, run verbatim."""

import os
import re
import shlex
import shutil
import sys

from support.programs import PROJECT, read_code_blocks, run


def test_the_readme_commands_print_the_documented_output(tmp_path):
    for name in ("Makefile", "pyproject.toml", ".venv"):
        (tmp_path / name).symlink_to(PROJECT / name)
    # These tests already run in the environment that make would install.
    make = tmp_path / "bin/make"
    make.parent.mkdir()
    make.write_text(
        f'#!/bin/sh\nexec {shlex.quote(shutil.which("make"))} -o .venv/installed-base "$@"'
    )
    make.chmod(0o755)
    env = {"PATH": f"{make.parent}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}

    readme = PROJECT / "README.md"
    commands = "\n".join(read_code_blocks(readme, "sh"))
    output = run(commands, program=["sh", "-e", "-c"], cwd=tmp_path, env=env).stdout
    (program,) = read_code_blocks(readme, "python")
    output += run(program, program=[sys.executable, "-c"], cwd=tmp_path).stdout

    def mask_numbers(text):
        """Numbers differ slightly between processors."""
        return re.sub(r"[\d.,]*\d", "0", " ".join(text.split()))

    expected = [line for block in read_code_blocks(readme, "text") for line in block.splitlines()]
    assert len(expected) > 3
    actual = mask_numbers(output)
    assert [line for line in expected if line != "…" and mask_numbers(line) not in actual] == []
