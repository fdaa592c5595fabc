import json
import resource
import sys

import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from moonshine_export import __version__
from moonshine_export.cli.main import app
from moonshine_export.validate.scoring import normalize_text
from support.media import write_media
from support.programs import PROJECT, run
from support.small_exports import write_stub_streaming


def test_version_list_and_completion_print_the_expected_output():
    assert run("--version").stdout == f"moonshine-export {__version__}\n"
    variants = {
        (row["command"], row["variant"]): row for row in json.loads(run("list", "--json").stdout)
    }
    assert "Community" in variants["attention", "base-es"]["license"]
    assert variants["streaming", "tiny-es"]["license"] == "MIT"
    completion_env = {
        "_MOONSHINE_EXPORT_COMPLETE": "complete_bash",
        "COMP_WORDS": "moonshine-export tra",
        "COMP_CWORD": "1",
    }
    assert run(env=completion_env).stdout.split() == ["transcribe"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("streaming smal-en", "Did you mean small-en?"),
        ("streaming base-en", "Run `moonshine-export attention base-en`"),
        ("attention base", "Did you mean base-en?"),
        ("attention es", "Did you mean base-es?"),
        ("transcribe BUNDLE a.wav b.wav", "-o DIR"),
        ("transcribe BUNDLE a.wav -o a.wav", ".srt"),
        ("transcribe BUNDLE a.wav --live", "needs a streaming export"),
        ("transcribe BUNDLE a.wav --max-chunk-sec 121", "between 1 and 120"),
        ("transcribe STREAMING a.wav --max-chunk-sec 20", "between 1 and 15.5"),
        ("transcribe BUNDLE a.wav --plot-range 1-2", "Add --plot"),
        ("transcribe STREAMING a.wav --live --normalize", "neither --method nor --normalize"),
        ("transcribe STREAMING a.wav --live --tokens-per-sec 0", "must be above 0"),
        ("transcribe STREAMING a.wav --engine tflite", "onnxruntime or executorch"),
        ("publish BUNDLE --repo name", "OWNER/NAME"),
    ],
)
def test_a_usage_error_exits_with_status_2(stub_bundle, tmp_path, arguments, message):
    directories = {"BUNDLE": stub_bundle, "STREAMING": write_stub_streaming(tmp_path, "fast")}
    command = (directories.get(word, word) for word in arguments.split())
    assert message in run(*command, status=2).stderr


def test_transcribing_imports_no_heavy_library(fast_bundle):
    program = [sys.executable, "-X", "importtime", "-m", "moonshine_export"]
    imports = {
        line.split("|")[-1].strip()
        for line in run(
            "transcribe", fast_bundle, fast_bundle / "test.wav", program=program
        ).stderr.splitlines()
    }
    assert "onnxruntime" in imports
    heavy_modules = {"torch", "onnx", "onnx_ir", "transformers", "huggingface_hub", "matplotlib"}
    assert not imports & heavy_modules


def test_duplicate_input_names_get_distinct_outputs_and_a_plot_is_saved(
    fast_bundle, bundles, tmp_path
):
    inputs = [directory / "test.wav" for directory in bundles.values()]
    run("transcribe", fast_bundle, *inputs, "-o", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["test.wav-2.json", "test.wav.json"]
    options = ("-o", tmp_path / "a.SRT", "--plot", tmp_path / "a.png")
    run("transcribe", fast_bundle, fast_bundle / "test.wav", *options)
    assert (tmp_path / "a.SRT").read_text().startswith("1\n00:00:00,")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_plot_range_selects_an_interval_of_a_long_file(fast_bundle, clips, tmp_path, monkeypatch):
    audio_path = write_media(
        tmp_path / "a.mkv", "flac", [(0, clips[0].samples), (70, clips[1].samples)]
    )
    plot = ("transcribe", fast_bundle, audio_path, "--plot", tmp_path / "a.png", "--plot-range")
    for time_range, status, message in [
        ("9", 2, "START-END"),
        ("0-31", 2, "30 s"),
        ("30-40", 1, "No"),
    ]:
        assert message in run(*plot, time_range, status=status).stderr
    figures = []
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, path, **_: figures.append(figure) or path.touch()
    )
    assert CliRunner().invoke(app, [*map(str, plot), "1:09-1:12.5"]).exit_code == 0
    waveform, attention = figures[0].axes
    assert attention.get_xlim() == (69, 72.5)
    words = [normalize_text(text.get_text()) for text in waveform.texts]
    assert len(words) > 3 and words == normalize_text(clips[1].text).split()[: len(words)]


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA needs Linux")
@pytest.mark.parametrize("name", ["catalog.json", "config.json", "manifest.jsonl", "days.wav"])
def test_oversized_input_is_rejected_under_a_memory_limit(stub_bundle, name):
    header = b"RIFF\xff\xff\xff\xffWAVEfmt "
    header += b"\x10\0\0\0\1\0\1\0\x40\x1f\0\0\x40\x1f\0\0\1\0\x08\0data\xff\xff\xff\xff"
    with (stub_bundle / name).open("wb") as file:
        file.write(header)
        file.truncate(4_000_000_000)
    command = {
        "catalog.json": ("catalog", "verify", stub_bundle),
        "config.json": ("transcribe", stub_bundle, stub_bundle / "test.wav"),
        "manifest.jsonl": ("bench", stub_bundle, "--audio", stub_bundle / name),
        "days.wav": ("transcribe", stub_bundle, stub_bundle / name),
    }[name]

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    result = run(*command, status=1, preexec_fn=limit_memory, env={"OPENBLAS_NUM_THREADS": "1"})
    assert "the limit of" in result.stderr
    (stub_bundle / name).unlink()


def test_make_quotes_variable_values():
    make = [
        "make",
        "--no-print-directory",
        "-C",
        PROJECT,
        "-o",
        ".venv/installed-base",
        "RUN=printf '%s\\n'",
    ]
    result = run(
        "export-es",
        "CHECKPOINT=my 'fine' tune; true",
        "FORCE=1",
        "MODEL_LANGUAGE=no",
        program=make,
        env={"OUT": "unrelated", "MAKEFLAGS": ""},
    )
    assert result.stdout.splitlines() == [
        "attention",
        "base-es",
        "--checkpoint",
        "my 'fine' tune; true",
        "--language",
        "no",
        "--force",
    ]


def test_control_characters_in_a_name_are_escaped(stub_bundle, tmp_path):
    name = "a\x1b[2J\x07b"
    directory = stub_bundle.rename(stub_bundle.with_name(name))
    (directory / name).touch()
    for arguments in (
        ("transcribe", directory, f"{name}.wav"),
        ("transcribe", directory, f"{name}.wav", "other.wav", "-o", tmp_path),
        ("catalog", "write", directory),
        ("catalog", "verify", directory),
        ("publish", directory, "--repo", "a/b", "--dry-run"),
    ):
        result = run(*arguments, status=None, env={"HF_HUB_OFFLINE": "1"})
        output = result.stdout + result.stderr
        assert r"a\x1b[2J\x07b" in output and not {"\x1b", "\x07"} & set(output)
