"""The Python API, and the programs that the manual shows."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest

import moonshine_export
from moonshine_export import ExportOptions, MoonshineError
from moonshine_export.export.attention.script import assemble_script
from moonshine_export.export.streaming.formats import get_exporter
from moonshine_export.runtime.streaming.formats import FORMATS, find_format
from support.programs import PROJECT, read_code_blocks, run

# Released manuals and model cards import these names from these modules.
RELEASED_MODULES = {
    "export_attention": "export.attention.pipeline",
    "ExportOptions": "export.finishing",
    "check_export": "export.recheck",
    "export_streaming": "export.streaming.pipeline",
    "load_audio": "runtime.audio",
    "audio_blocks": "runtime.audio",
    "open_export": "runtime.opening",
    "transcribe_long": "runtime.transcript",
    "MoonshineError": "runtime.errors",
    "LiveTranscriber": "runtime.streaming.live",
}


def test_every_name_is_defined_in_its_released_module():
    modules = {n: getattr(moonshine_export, n).__module__ for n in moonshine_export.__all__}
    for name, module in RELEASED_MODULES.items():
        assert modules[name] == f"moonshine_export.{module}"
    assert not hasattr(moonshine_export, "export_everything")


def test_importing_the_cli_does_not_import_numpy():
    code = "import sys, moonshine_export.cli.main; print('numpy' in sys.modules)"
    assert run(code, program=[sys.executable, "-c"]).stdout.strip() == "False"


def test_paths_may_be_strings(stub_bundle):
    options = ExportOptions(checkpoint=Path("mine"), out="~/models", audio="clips")
    assert options.checkpoint == "mine"
    assert options.out == Path.home() / "models"
    assert options.audio == ExportOptions(audio=["clips"]).audio == [Path("clips")]
    assert moonshine_export.verify(str(stub_bundle), str(stub_bundle / "catalog.json")) == []
    with pytest.raises(MoonshineError, match="made from a local directory"):
        moonshine_export.check_export(str(stub_bundle))


def test_every_package_is_installed_and_has_at_most_14_modules():
    setuptools = tomllib.loads((PROJECT / "pyproject.toml").read_text())["tool"]["setuptools"]
    directories = [PROJECT.joinpath(*name.split(".")[1:]) for name in setuptools["packages"]]
    subpackages = {path.parent for parent in directories for path in parent.glob("*/__init__.py")}
    assert subpackages <= set(directories)
    assert max(len(list(directory.glob("*.py"))) for directory in directories) <= 14


@pytest.mark.parametrize("export_format", FORMATS.values(), ids=FORMATS)
def test_every_format_has_an_exporter_and_is_detected_from_its_paths(export_format):
    assert callable(get_exporter(export_format))
    assert find_format(f"tiny-en/{export_format.get_path('encoder')}") is export_format


def test_the_script_defines_the_documented_library_names():
    names = {"__name__": "builtins"}
    exec(assemble_script(), names)
    expected = "MoonshineAttention load_audio transcribe_long Tokens token_spans group"
    assert names.keys() >= set(expected.split())


def read_examples(page):
    return read_code_blocks(PROJECT / page, "python")


def test_the_manuals_export_example_runs(
    tiny_source, small_validation_set, small_random_weights, clips, monkeypatch, tmp_path, capsys
):
    monkeypatch.chdir(tmp_path)
    (example,) = read_examples("docs/python-api.md")
    exec(example, {})
    assert capsys.readouterr().out.splitlines()[-1] == clips[0].text


def test_the_manuals_live_example_runs(fast_export, clips, monkeypatch, capsys, tmp_path):
    (tmp_path / "out").symlink_to(fast_export.parents[1])
    monkeypatch.chdir(tmp_path)
    (example,) = read_examples("docs/streaming.md")
    example = example.replace("tiny-en-fast-int8-stand-in", fast_export.name)
    shutil.copyfile(clips[0].path, tmp_path / "talk.wav")
    exec(example, {})
    assert f"True {clips[0].text}" in capsys.readouterr().out
