"""Install uv, create .venv, and install one extra at the versions in uv.lock.

    python3 tools/install_packages.py base|devices|peers|clients|dev

Make runs this with whichever Python it was given, so it uses nothing newer than Python 3.8.
"""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from check_system import find_system_error

UV_DIRECTORY = Path(".uv")
UV = UV_DIRECTORY / "bin/uv"
VENV = Path(".venv")
VENV_PYTHON = VENV / "bin/python"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def run_step(hint: str, *command: str | Path) -> None:
    """Run `command` with its output on standard error, and exit with `hint` if it fails."""
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"error: {hint}")


def install_uv() -> None:
    if UV.exists():
        return
    print(f"Installing uv into {UV_DIRECTORY}", file=sys.stderr)
    hint = (
        f"{sys.executable} cannot create a virtual environment. Install its venv module "
        "(python3-venv on Debian and Ubuntu), or pass another Python: make PYTHON=..."
    )
    run_step(hint, sys.executable, "-m", "venv", "--clear", UV_DIRECTORY)
    hint = "pip could not install uv. Check the connection, then run make again."
    pip = (UV_DIRECTORY / "bin/python", "-m", "pip", "--disable-pip-version-check")
    run_step(hint, *pip, "install", "--quiet", "--only-binary", "uv", "uv>=0.14")


def has_python_version(python: str | Path, version: str) -> bool:
    try:
        output = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return False
    return output.startswith(f"Python {version}.")


def create_venv() -> None:
    """Create .venv, or replace one of another Python. uv clears it once it has an interpreter."""
    version = Path(".python-version").read_text().strip()
    if has_python_version(VENV_PYTHON, version):
        return
    action = "Replacing" if VENV.exists() else "Creating"
    print(f"{action} {VENV} with Python {version}", file=sys.stderr)
    hint = (
        f"Python {version} is not installed, and uv could not download it. Install Python "
        f"{version} from python.org or your package manager, then run make again. "
        f"If it is not on the PATH, pass it: make PYTHON=/path/to/python{version} ..."
    )
    python = sys.executable if has_python_version(sys.executable, version) else version
    run_step(hint, UV, "venv", "--quiet", "--clear", "--python", python, VENV)


def install_requirement(hint: str, *arguments: str | Path) -> None:
    """Unlike pip, uv compiles no bytecode unless asked, and PyTorch then imports slowly."""
    options = ("--quiet", "--compile-bytecode", "--python", VENV_PYTHON)
    run_step(hint, UV, "pip", "install", *options, *arguments)


def install_torch(constraints: str) -> None:
    """Install only torch from TORCH_INDEX. Its CPU build then satisfies every later install."""
    (version,) = re.findall(r"^torch==(\S+)", constraints, re.MULTILINE)
    installed = VENV.glob("lib/*/site-packages/torch-*.dist-info")
    if any(re.fullmatch(rf"torch-{version}(\+.*)?", path.stem) for path in installed):
        return
    index_url = os.environ.get("TORCH_INDEX")
    if index_url:
        hint = f"TORCH_INDEX did not provide torch {version}. Check the URL, or omit it."
        install_requirement(hint, "--no-deps", "--index", index_url, f"torch=={version}")
    elif platform.system() == "Linux":
        print(
            "PyTorch's default build downloads over 2 GB of CUDA libraries, which no export uses. "
            f"To avoid them, press Ctrl-C and add TORCH_INDEX={CPU_TORCH_INDEX} to this command.",
            file=sys.stderr,
        )


def install_extra(extra: str) -> None:
    """`uv sync` would replace a CPU build of torch, so the lock is applied as constraints."""
    print(f"Installing the {extra} packages into {VENV}", file=sys.stderr)
    constraints = VENV / "constraints.txt"
    export = (UV, "export", "--quiet", "--frozen", "--all-extras", "--no-emit-project")
    run_step("uv.lock cannot be read. Restore it with git.", *export, "-o", constraints)
    install_torch(constraints.read_text())
    hint = f"uv could not install the {extra} packages. Check the connection and the free space."
    project = "." if extra == "base" else f".[{extra}]"
    install_requirement(hint, "--constraints", constraints, "--editable", project)


def main() -> None:
    extra = sys.argv[1]
    if error := find_system_error(extra):
        sys.exit(f"error: {error}")
    try:
        install_uv()
        create_venv()
        install_extra(extra)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
