"""What make does before a command runs. uv is real, and its packages come from local wheels."""

import json
import platform
import runpy
import shutil
import sys
import zipfile

import pytest

from support.programs import PROJECT, UV, run

pytestmark = pytest.mark.skipif(not UV.exists(), reason="make has not installed uv")


def write_wheel(directory, name, version, *requirements):
    metadata = [
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requirements),
    ]
    path = directory / name / f"{name}-{version}-py3-none-any.whl"
    path.parent.mkdir(parents=True)
    with zipfile.ZipFile(path, "w") as wheel:
        prefix = f"{name}-{version}.dist-info"
        wheel.writestr(f"{prefix}/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata]))
        wheel.writestr(f"{prefix}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{prefix}/RECORD", "")
    path.with_name("index.html").write_text(f'<a href="{path.as_uri()}">{path.name}</a>')


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A project that needs only torch, which in turn needs a CUDA library."""
    write_wheel(tmp_path / "default", "torch", "2.0", "cuda")
    write_wheel(tmp_path / "default", "cuda", "1.0")
    write_wheel(tmp_path / "cpu", "torch", "2.0+cpu")
    directory = tmp_path / "checkout"
    (directory / "src/toy").mkdir(parents=True)
    for name in ("src/toy/__init__.py", "__init__.py"):
        (directory / name).touch()
    for name in ("Makefile", ".python-version", "tools", ".uv"):
        (directory / name).symlink_to(PROJECT / name)
    (directory / "pyproject.toml").write_text(
        '[project]\nname = "toy"\nversion = "1"\ndependencies = ["torch==2.0"]\n'
        "optional-dependencies.dev = []\n"
        '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    )
    monkeypatch.chdir(directory)
    for name in ("TORCH_INDEX", "MAKEFLAGS", "PYTHON"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "default").as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    run("lock", "--python", sys.executable, program=[UV])
    return directory


def run_make(extra, *variables, status=0):
    target = f".venv/installed-{extra}"
    return run(target, f"PYTHON={sys.executable}", *variables, program=["make"], status=status)


def list_packages():
    output = run("pip", "list", "--python", ".venv", "--format", "json", program=[UV]).stdout
    return {package["name"]: package["version"] for package in json.loads(output)}


def test_the_cuda_download_warning_is_printed_once(checkout):
    assert ("TORCH_INDEX=" in run_make("base").stderr) == (sys.platform == "linux")
    assert "TORCH_INDEX=" not in run_make("dev").stderr
    assert list_packages() == {"cuda": "1.0", "torch": "2.0", "toy": "1"}


def test_a_later_install_without_torch_index_keeps_the_cpu_torch(checkout):
    run_make("base", f"TORCH_INDEX={(checkout.parent / 'cpu').as_uri()}")
    run_make("dev")
    assert list_packages() == {"torch": "2.0+cpu", "toy": "1"}


def test_an_older_venv_is_replaced_only_once_python_is_found(checkout):
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/pyvenv.cfg").write_text("version = 3.11.7\n")
    (checkout / ".venv/bin/python").write_text("#!/bin/sh\necho Python 3.11.7\n")
    (checkout / ".venv/bin/python").chmod(0o755)
    version_file = checkout / ".python-version"
    version_file.unlink()
    version_file.write_text("3.99\n")
    assert "Install Python 3.99" in run_make("base", status=2).stderr
    assert "3.11.7" in (checkout / ".venv/pyvenv.cfg").read_text()
    shutil.copyfile(PROJECT / ".python-version", version_file)
    assert "Replacing .venv" in run_make("base").stderr
    assert run("--version", program=[".venv/bin/python"]).stdout.startswith("Python 3.14.")


@pytest.mark.parametrize(
    ("system", "machine", "release", "extra", "expected"),
    [
        ("Darwin", "arm64", "14.0", "base", ""),
        ("Darwin", "arm64", "13.6.1", "base", "need macOS 14"),
        ("Darwin", "arm64", "14.7", "peers", "need macOS 15"),
        ("Darwin", "x86_64", "15.1", "devices", "Apple silicon"),
        ("Linux", "aarch64", "2.28", "devices", ""),
        ("Linux", "x86_64", "2.31", "peers", "glibc 2.34"),
        ("Linux", "x86_64", "", "base", "glibc 2.28"),
        ("Windows", "AMD64", "", "base", "WSL"),
    ],
)
def test_make_rejects_a_system_without_builds(
    monkeypatch, system, machine, release, extra, expected
):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (release,))
    monkeypatch.setattr(platform, "libc_ver", lambda: (release and "glibc", release))
    error = runpy.run_path(PROJECT / "tools/check_system.py")["find_system_error"](extra)
    assert expected in error and bool(error) == bool(expected)
