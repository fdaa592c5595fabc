"""What users install, without our lock file. This takes minutes: `make test-installed` runs it."""

import json
import os
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from moonshine_export import ExportOptions, __version__, export_streaming, open_export
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.runtime.streaming.executorch_engine import get_method_name
from moonshine_export.validate.clients.drivers import find_node
from moonshine_export.validate.clients.requirements import EXECUTORCH_RELEASE
from moonshine_export.validate.clips import load_bundled_clips
from moonshine_export.validate.scoring import normalize_text
from support.media import write_latin1_tagged_wav
from support.programs import PROJECT, UV, read_card_program, run

CLIP = load_bundled_clips("en")[0]
# Reads the inputs and writes the outputs of each method, in one NumPy archive per method.
RUN_PROGRAMS = """
import sys
import numpy as np, torch
from executorch.runtime import Runtime

for path, method, archive in zip(*[iter(sys.argv[1:])] * 3):
    program = Runtime.get().load_program(path)
    inputs = [torch.from_numpy(array) for array in np.load(archive).values()]
    np.savez(archive, *program.load_method(method).execute(inputs))
"""


def create_environment(python, directory, *requirements, torch=None):
    """Install with pip, as the manual and the cards do. Return the bin directory."""
    run("-m", "venv", directory, program=[python])
    pip = [directory / "bin/pip", "install", "--quiet"]
    if torch and (index_url := os.environ.get("TORCH_INDEX")):
        run("--no-deps", "--index-url", index_url, torch, program=pip)
    run(*requirements, program=pip)
    return directory / "bin"


def get_requirements(export_directory, installer):
    """Return the packages that a card says to install."""
    card = (export_directory / "README.md").read_text()
    return shlex.split(re.search(rf"{installer} install ([^`\n]+)", card)[1])


@pytest.fixture(scope="module")
def python_3_10():
    # A pyenv shim exposes only the version that PYENV_VERSION selects.
    env = {"PYENV_VERSION": "3.10"}
    python = run("python", "find", "--no-project", "3.10", program=[UV], env=env, status=None)
    assert python.returncode == 0, "this needs Python 3.10: run `.uv/bin/uv python install 3.10`"
    program = [python.stdout.strip(), "-c"]
    return run("import sys; print(sys.executable)", program=program, env=env).stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    ignored = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__")
    copy = shutil.copytree(PROJECT, tmp_path_factory.mktemp("git") / "sources", ignore=ignored)
    identity = ("-c", "user.name=tests", "-c", "user.email=tests@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run(*identity, *command, program=["git"], cwd=copy)
    return copy


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run("build", "--wheel", "--out-dir", directory, repository, program=[UV])
    (torch,) = re.findall(r"\btorch==[\d.]+", (PROJECT / "pyproject.toml").read_text())
    wheels = directory.glob("*.whl")
    yield create_environment(sys.executable, directory / "venv", *wheels, torch=torch)
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def exports(installed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere")
    command = [installed / "moonshine-export", "attention", "tiny-en"]
    run("--profile", "fast", program=command, cwd=directory)
    run("--for", "moonshine,sherpa-onnx,transformers-js,onnx", program=command, cwd=directory)
    write_wav(directory / "out/attention/speech.wav", CLIP.samples)
    return directory / "out/attention"


@pytest.fixture(scope="module")
def bundle(exports):
    return exports / "tiny-en-fast"


def test_the_wheel_exports_and_transcribes_outside_the_checkout(installed, bundle):
    command = [installed / "moonshine-export", "transcribe"]
    output = run(bundle, bundle / "test.wav", program=command, cwd=bundle.parent).stdout
    assert json.loads(output)["text"] == CLIP.text
    assert list(installed.parent.glob("lib/*/site-packages/moonshine_export/py.typed"))
    record = json.loads((bundle / "catalog.json").read_text())["exports"]["."]
    assert record["tools"]["moonshine-export"] == __version__


def test_a_git_url_installs_and_gives_the_same_export(installed, repository, bundle, tmp_path):
    pip = [installed / "pip", "--quiet"]
    run("uninstall", "--yes", "moonshine-export", program=pip)
    run("install", f"git+{repository.as_uri()}", program=pip)
    command = [installed / "moonshine-export"]
    run("attention", "tiny-en", "--profile", "fast", program=command, cwd=tmp_path)
    catalog = tmp_path / "out/attention/tiny-en-fast/catalog.json"
    assert catalog.read_text() == (bundle / "catalog.json").read_text()


@pytest.mark.parametrize("versions", ["newest", "3.10", "oldest"])
def test_the_script_runs(bundle, python_3_10, versions, tmp_path):
    python, *requirements = {
        "newest": (sys.executable, *get_requirements(bundle, "pip")),
        "3.10": (python_3_10, "av", "numpy", "onnxruntime==1.23.2"),
        "oldest": (python_3_10, "av==14.1.0", "numpy==1.24.0", "onnxruntime==1.23.2"),
    }[versions]
    programs = create_environment(python, tmp_path / "venv", *requirements)
    audio = write_latin1_tagged_wav(tmp_path / "tagged.wav", CLIP.samples)
    script = [programs / "python", "-B", bundle / "moonshine_timestamps.py", audio]
    for method in ("calibrated", "whisper", "moonshine"):
        transcript = json.loads(run("--method", method, program=script).stdout)
        assert [chunk["text"] for chunk in transcript["chunks"]] == CLIP.text.split()


@pytest.mark.parametrize("client", ["moonshine", "sherpa-onnx", "onnx"])
def test_a_cards_python_program_runs_on_the_newest_packages(exports, client, tmp_path):
    directory = exports / f"tiny-en-{client}"
    programs = create_environment(sys.executable, tmp_path, *get_requirements(directory, "pip"))
    output = run(
        read_card_program(directory, "python"), program=[programs / "python", "-c"], cwd=exports
    )
    assert normalize_text(output.stdout.splitlines()[0]) == normalize_text(CLIP.text)


@pytest.mark.skipif(not find_node(), reason="Node 26 is not on the PATH")
def test_a_cards_node_program_runs_on_the_newest_packages(exports):
    directory = exports / "tiny-en-transformers-js"
    npm = ["npm", "install", "--ignore-scripts", "--prefix", exports]
    run(*get_requirements(directory, "npm"), program=npm)
    (exports / "app.mjs").write_text(read_card_program(directory, "js"))
    assert run("app.mjs", program=[find_node()], cwd=exports).stdout.strip() == CLIP.text


def test_the_oldest_executorch_gives_the_same_outputs(
    checkpoint, python_3_10, single_bucket, tmp_path
):
    requirements = (f"executorch=={EXECUTORCH_RELEASE}", "torch==2.12.*")
    programs = create_environment(
        python_3_10, tmp_path / "venv", *requirements, torch=requirements[1]
    )
    options = ExportOptions(checkpoint, tmp_path)
    rng = np.random.default_rng(0)
    arguments, expected = [], {}
    for settings in ({"contract": "anira"}, {"contract": "fast"}, {"int8": True}):
        outcome = export_streaming("tiny-en", ["xnnpack"], options=options, **settings)
        model = open_export(outcome.folder, "executorch")
        for graph, (inputs, _) in model.contract.get_signatures().items():
            feed = {spec.name: (2 * rng.random(spec.shape)).astype(spec.dtype) for spec in inputs}
            archive = tmp_path / f"{len(expected)}.npz"
            np.savez(archive, *feed.values())
            path = outcome.folder / model.format.get_path(graph)
            arguments += [path, get_method_name(graph), archive]
            expected[archive] = model.get_engine(graph).run(feed).values()
    run(RUN_PROGRAMS, *arguments, program=[programs / "python", "-c"])
    shutil.rmtree(programs.parent)
    assert len(expected) == 6
    for archive, outputs in expected.items():
        for actual, output in zip(np.load(archive).values(), outputs, strict=True):
            np.testing.assert_allclose(actual, output, atol=1e-4 * (1 + np.abs(output).max()))
