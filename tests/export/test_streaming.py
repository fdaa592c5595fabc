import importlib.util
import itertools
import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MoonshineStreamingForConditionalGeneration

from moonshine_export.catalog.catalog import read_record
from moonshine_export.catalog.validation_report import ValidationReport
from moonshine_export.catalog.verify import verify
from moonshine_export.export.finishing import ExportOptions
from moonshine_export.export.recheck import check_export
from moonshine_export.export.streaming.pipeline import export_streaming
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.runtime.onnx_engine import OnnxEngine
from moonshine_export.runtime.opening import open_export
from moonshine_export.runtime.streaming.contract import Contract
from moonshine_export.runtime.streaming.stream import Stream
from moonshine_export.runtime.transcript import transcribe_long
from support.programs import find_files_with_local_paths, format_failures, run


@pytest.mark.parametrize("export", ["anira", "fast"], indirect=True)
def test_every_format_is_validated_and_matches_transformers(export):
    directory = export
    loops = [
        check for check in ValidationReport.read(directory).checks if "closed loop" in check.name
    ]
    assert [check.name.split()[0] for check in loops] == [
        "onnx",
        "xnnpack",
        "coreml-pte",
        "mlpackage",
    ]
    assert {(check.status, check.figures["words differing"]) for check in loops} == {("passed", 0)}
    assert ("did not run" in loops[-1].note) == (sys.platform != "darwin")
    assert verify(directory) == []


def test_anira_signatures_match_the_published_ones(anira_export):
    encoder, decoder = (
        OnnxEngine(anira_export / f"{name}.onnx") for name in ("encoder", "decoder")
    )
    assert [(s.name, s.dtype[0], *s.shape) for s in encoder.inputs + encoder.outputs] == [
        ("audio", "f", 1, 8000),
        ("conv1_buffer", "f", 1, 56, 4),
        ("conv2_buffer", "f", 1, 112, 4),
        ("features", "f", 1, 2 * 16 + 4, 56),
        ("position", "i", 1),
        ("length", "i", 1),
        ("k_cross", "f", 2, 1, 2, 25, 24),
        ("v_cross", "f", 2, 1, 2, 25, 24),
        ("conv1_buffer_out", "f", 1, 56, 4),
        ("conv2_buffer_out", "f", 1, 112, 4),
        ("features_out", "f", 1, 36, 56),
    ]
    names = "token position k_self v_self k_cross v_cross memory_length logits k_new v_new"
    assert [spec.name for spec in decoder.inputs + decoder.outputs] == names.split()
    assert [spec.shape[3] for spec in decoder.inputs[2:6]] == [128, 128, 800, 800]


def test_anira_descriptions_and_catalog_have_the_expected_keys(anira_export):
    description = json.loads((anira_export / "moonshine-tiny-en-encoder.model.json").read_text())
    assert list(description) == ["models", "state", "inputs", "outputs"]
    assert [(m["engine"], m.get("provider")) for m in description["models"]] == [
        ("onnxruntime", None),
        ("executorch", None),
        ("executorch", "coreml"),
        ("org.anira-project.models.coreml", "coreml"),
    ]
    assert all((anira_export.parent / m["path"]).exists() for m in description["models"])
    roles = [spec["role"] for spec in description["inputs"]]
    assert roles == ["buffer"] + ["state"] * 3 + ["static"] * 2
    assert description["inputs"][3]["state_source"] == "features_out"
    files = {e["path"]: e for e in json.loads((anira_export / "catalog.json").read_text())["files"]}
    assert files["executorch/encoder_coreml.pte"]["provider"] == "coreml"
    assert files["coreml/decoder.mlpackage/Manifest.json"]["model"] == "moonshine-tiny-en-decoder"
    assert "engine" not in files["tokenizer.bin"]


def test_fast_graphs_have_fixed_shapes_and_one_copy_of_the_weights(fast_export, anira_export):
    for file in fast_export.glob("*.onnx"):
        engine = OnnxEngine(file)
        assert all(
            type(size) is int for spec in engine.inputs + engine.outputs for size in spec.shape
        )
    weights_size = (anira_export / "decoder.onnx").stat().st_size
    assert (fast_export / "decoder.onnx_data").stat().st_size < 1.1 * weights_size
    assert (fast_export / "executorch/decoder.pte").stat().st_size < 3 * weights_size


@pytest.mark.parametrize(
    ("export", "engine"),
    [
        *itertools.product(["anira", "fast"], ["onnxruntime", "executorch"]),
        ("int8", "onnxruntime"),
        ("int8_xnnpack", "executorch"),
    ],
    indirect=["export"],
)
def test_long_audio_continues_in_new_segments(export, engine, clips, request):
    if "xnnpack" in request.node.name:
        request.getfixturevalue("single_bucket")
    pause, speech_clips = np.zeros(40000, np.float32), clips[:4] + clips[:1]
    audio = np.concatenate([part for clip in speech_clips for part in (clip.samples, pause)])
    result = transcribe_long(open_export(export, engine), audio)
    assert result["text"] == " ".join(clip.text for clip in speech_clips)
    assert len(result["chunks"]) == (5 if export.name == "tiny-en" else len(result["text"].split()))


def test_rebuild_in_another_directory_gives_an_identical_catalog(
    anira_export, checkpoint, tmp_path
):
    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    result = run(
        "streaming", "tiny-en", "--checkpoint", moved, cwd=tmp_path, env={"PYTHONHASHSEED": "9"}
    )
    rebuilt = tmp_path / "out/streaming/tiny-en"
    assert (rebuilt / "catalog.json").read_text() == (anira_export / "catalog.json").read_text()
    expected_prefixes = "Language|Licence|Base model|Building|Checking"
    assert all(re.match(expected_prefixes, line) for line in result.stderr.splitlines())
    assert not find_files_with_local_paths(rebuilt)


def test_vectors_can_be_replayed_on_another_engine(fast_export):
    model, directory = open_export(fast_export, "executorch"), fast_export / "vectors"
    stream = Stream(model.contract, model.contract.get_buckets(), model.get_engine)

    def load_tensor(entry):
        return np.fromfile(directory / entry["file"], "<f4").reshape(entry["shape"])

    *steps, _, block, _ = json.loads((directory / "calls.json").read_text())["calls"]
    for step in steps:
        stream.step(load_tensor(step["inputs"]["audio"])[0])
    stream.flush()
    logits, _ = stream.score(block["inputs"]["token"][0][:3], 0)
    np.testing.assert_allclose(logits, load_tensor(block["outputs"]["logits"]), atol=1e-3)


@pytest.mark.parametrize("export", ["anira", "fast"], indirect=True)
def test_card_example_runs(export, clips, tmp_path):
    directory = shutil.copytree(export, tmp_path / "export")
    shutil.copy(clips[1].path, directory / "speech.wav")
    (example,) = re.findall(
        r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL
    )
    assert (
        run(example, program=[sys.executable, "-c"], cwd=directory).stdout.strip() == clips[1].text
    )


def test_upstream_exporter_matches_transformers_and_our_export(anira_export, checkpoint, tmp_path):
    directory = shutil.copytree(anira_export, tmp_path / "export")
    outcome = check_export(directory, record=True, checkpoint=str(checkpoint), upstream=True)
    assert outcome.passed, format_failures(outcome.verdict)
    names = [check.name for check in ValidationReport.read(directory).checks]
    assert names[-2:] == ["upstream graphs", "against upstream"]
    assert verify(directory) == []


def test_stand_in_export_is_labeled_and_cannot_be_published(small_random_weights, tmp_path):
    outcome = export_streaming(
        "tiny-de", ["onnx"], stand_in=True, options=ExportOptions(out=tmp_path)
    )
    directory = outcome.folder
    assert outcome.passed, format_failures(outcome.verdict)
    assert directory.name == "tiny-de-stand-in"
    assert read_record(directory).stand_in and ValidationReport.read(directory).stand_in
    assert "STAND-IN" in (directory / "README.md").read_text()
    assert "stand-in" in run("publish", directory, "--repo", "a/b", "--dry-run", status=1).stderr


def test_untied_embedding_is_quantized(checkpoint, single_bucket, tmp_path):
    model = MoonshineStreamingForConditionalGeneration.from_pretrained(checkpoint)
    model.config.tie_word_embeddings = False
    model.proj_out.weight = torch.nn.Parameter(model.proj_out.weight.detach() * 1.1)
    model.save_pretrained(shutil.copytree(checkpoint, tmp_path / "untied"))
    options = ExportOptions(str(tmp_path / "untied"), tmp_path)
    outcome = export_streaming("tiny-en", ["onnx"], int8=True, options=options)
    assert outcome.passed, format_failures(outcome.verdict)
    initializers = load_graph(outcome.folder / "decoder_b16_m800.onnx").graph.initializers
    assert "embedding.weight.int8" in initializers and "embedding.weight" not in initializers


def test_download_succeeds_after_an_http_403_error(hub, checkpoint, tmp_path):
    command = ("streaming", "tiny-zh", "--format", "onnx", "--out", tmp_path)
    hub.faults.append(["streaming-tiny-zh", 403, 1])
    message = run(*command, env=hub.env, status=1).stderr
    assert all(
        part in message for part in ("moonshine-streaming-tiny-zh", "CHECKPOINT=", "STAND_IN=1")
    )
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    commit = hub.add("moonshine-ai/moonshine-streaming-tiny-zh", files)
    run(*command, env=hub.env)
    assert read_record(tmp_path / "streaming/tiny-zh").source.revision == commit


def set_other_model_type(directory):
    (directory / "config.json").write_text('{"model_type": "whisper"}')


def rename_weights_to_pickle(directory):
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")


def shrink_intermediate_size(directory):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (set_other_model_type, "type 'whisper'"),
        (rename_weights_to_pickle, "only pickled weights"),
        (shrink_intermediate_size, r"mlp\.fc1\.bias has shape"),
        (lambda directory: (directory / "model.safetensors").unlink(), "has no weights"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"\1" * 99), "is corrupt"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "own tokenizer.json"),
    ],
)
def test_invalid_checkpoint_error_names_the_cause(checkpoint, tmp_path, corrupt, expected):
    corrupt(directory := shutil.copytree(checkpoint, tmp_path / "checkpoint"))
    with pytest.raises(MoonshineError, match=expected):
        export_streaming("tiny-en", options=ExportOptions(str(directory), tmp_path))


def test_missing_format_dependency_error_names_the_extra(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: name != "executorch" and find(name)
    )
    with pytest.raises(MoonshineError, match="`devices` extra"):
        export_streaming("tiny-en", ["xnnpack"])


def test_only_anira_dimensions_are_reported_as_drop_in_compatible(anira_export):
    contract = Contract("anira", 620, 10, 512, 16, 4, 160, 16, 10, 8, 64, 12288)
    assert contract.anira_model == "small-de"
    changes = ({"lookahead": 12}, {"vocab_size": 12290}, {"contract": "fast"})
    assert not any(replace(contract, **change).anira_model for change in changes)
    assert "not a drop-in" in (anira_export / "README.md").read_text()
    files = json.loads((anira_export / "catalog.json").read_text())["files"]
    fetched_by_anira = [file["path"] for file in files if not file.keys() & {"engine", "provider"}]
    assert "tokenizer.bin" in fetched_by_anira and "vectors" not in "".join(fetched_by_anira)


def test_vectors_record_the_unpadded_token_count(fast_export):
    calls = json.loads((fast_export / "vectors/calls.json").read_text())["calls"][-2:]
    assert [(len(c["inputs"]["token"][0]), c["real_tokens"]) for c in calls] == [(16, 3), (1, 1)]
