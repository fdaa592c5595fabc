"""Reject a system that the locked packages have no build for, before anything is downloaded."""

from __future__ import annotations

import platform

# The oldest macOS and glibc that ONNX Runtime and PyTorch, and then moonshine-voice, are built for.
MIN_VERSIONS = {"base": ((14,), (2, 28)), "peers": ((15,), (2, 34))}


def find_system_error(extra: str) -> str:
    """Return why the packages of `extra` cannot be installed on this system, or ""."""
    macos, glibc = MIN_VERSIONS.get(extra, MIN_VERSIONS["base"])
    if platform.system() == "Darwin":
        if platform.machine() != "arm64":
            return (
                "ONNX Runtime is built only for Macs with Apple silicon. On one, pass a Python "
                "that does not run under Rosetta: make PYTHON=... Otherwise use Linux."
            )
        release = platform.mac_ver()[0]
        if _parse_version(release) < macos:
            return f"the {extra} packages need macOS {macos[0]}, and this is {release}. Update it."
        return ""
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "this needs a Mac, or Linux on x86-64 or Arm64. On Windows, use WSL."
    library, release = platform.libc_ver()
    if library != "glibc" or _parse_version(release) < glibc:
        return (
            f"the {extra} packages need glibc {glibc[0]}.{glibc[1]} or newer. "
            "Use a newer Linux, such as Debian 12 or Ubuntu 22.04."
        )
    return ""


def _parse_version(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in release.split(".") if part.isdigit())
