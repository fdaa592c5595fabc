"""The streaming export for Moonshine's SDK. tests/clients runs it in that SDK."""

import json
import shutil
from dataclasses import replace

import onnx_ir as ir
import pytest

from moonshine_export import (
    ExportOptions,
    LiveTranscriber,
    MoonshineError,
    evaluate,
    export_streaming,
    open_export,
    transcribe_long,
    verify,
)
from moonshine_export.catalog.catalog import read_record
from moonshine_export.export.graphs.sdk_streaming import build_sdk_graphs
from moonshine_export.graph.builder import Builder, replace_all_uses
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.runtime.audio.segments import normalize_loudness
from moonshine_export.runtime.onnx_engine import OnnxEngine
from moonshine_export.upstream import stand_in
from moonshine_export.upstream.streaming_source import open_streaming_source
from moonshine_export.upstream.variants import find_variant
from moonshine_export.validate import thresholds
from moonshine_export.validate.graphs.inspection import inspect_path
from moonshine_export.validate.streaming import sdk_check
from moonshine_export.validate.streaming.references import References
from moonshine_export.validate.streaming.sdk_check import run_sdk_loop
from support.programs import find_files_with_local_paths, format_failures, run
from support.validation import create_streaming_validator

TINY = find_variant("streaming", "tiny-en")


@pytest.fixture(autouse=True)
def disable_clients(monkeypatch):
    monkeypatch.setattr(sdk_check, "get_drivers", lambda _: [])


@pytest.fixture(scope="module")
def validator(checkpoint):
    return create_streaming_validator(
        open_streaming_source(TINY, checkpoint), "fast", True, "moonshine"
    )


def test_export_transcribes_live_and_from_files_and_can_be_published(
    sdk_export, checkpoint, clips, hub, tmp_path
):
    assert sdk_export.name == "tiny-en-moonshine" and not find_files_with_local_paths(sdk_export)
    model = open_export(sdk_export)
    transcript = transcribe_long(model, clips[1].samples)
    assert transcript["text"] == clips[1].text and len(transcript["chunks"]) > 9
    live = LiveTranscriber(model)
    updates = live.push(normalize_loudness(clips[0].samples)) + live.finish()
    assert [update.text for update in updates if update.is_final] == [clips[0].text]
    (tmp_path / "list.jsonl").write_text(
        json.dumps({"audio": str(clips[2].path), "text": clips[2].text})
    )
    scores = evaluate(sdk_export, tmp_path / "list.jsonl", checkpoint).scores
    assert [score.error_rate for score in scores] == [0, 0]
    run("publish", sdk_export, "--repo", "team/live", env=hub.env)
    run("download", "team/live", "--out", tmp_path / "downloaded", env=hub.env)
    assert verify(tmp_path / "downloaded" / sdk_export.name) == []
    assert "ModelArch.TINY_STREAMING" in (tmp_path / "downloaded/README.md").read_text()


def test_inspect_reports_compatible_clients(sdk_export):
    loads = inspect_path(sdk_export)["loads"]
    assert [client for client, error in loads.items() if error] == ["sherpa-onnx"]


def test_name_cannot_replace_an_export_of_another_target(sdk_export, checkpoint):
    options = ExportOptions(checkpoint, sdk_export.parents[1], name=sdk_export.name)
    assert "another target" in export_streaming("tiny-en", "onnx", options=options).error


def test_float_graphs_match_transformers(monkeypatch):
    """Five layers each drop their left context. Only GELU's tanh approximation differs."""
    monkeypatch.setitem(stand_in.SIZES, "tiny", stand_in.StandInDimensions(40, 32, 5, 2, 16, 0.5))
    source = open_streaming_source(replace(TINY, name="tiny-de"), stand_in=True)
    engines = {
        name: OnnxEngine(serialize_model(model)) for name, model in build_sdk_graphs(source).items()
    }
    references = list(References(source, (), with_augmentations=False))[:2]
    results = run_sdk_loop(source.build_sdk_config(), engines.__getitem__, references, 300)
    assert [metric.value < 2e-3 for metric in results.get_metrics()] == [True] * 3


def remove_causal_mask(decoder):
    for node in decoder.graph:
        node.attributes.pop("unidirectional", None)


def increment_position_offset(adapter):
    op, offset = Builder(adapter), adapter.graph.inputs[1]
    (consumer,) = offset.consumers()
    op.insert_before(consumer)
    consumer.replace_input_with(1, op.Add(offset, 1))


def return_stale_state(frontend):
    (state,) = (value for value in frontend.graph.outputs if value.name == "conv2_buffer_out")
    replace_all_uses(state, Builder(frontend).Identity(frontend.graph.inputs[4]))


def zero_state_input(frontend):
    op, state = Builder(frontend), frontend.graph.inputs[3]
    (consumer,) = state.consumers()
    op.insert_before(consumer)
    consumer.replace_input_with(0, op.Mul(state, 0.0))


def zero_weight_tile(decoder):
    value = decoder.graph.initializers["decoder.layers.1.mlp.fc2.int8.tiles"]
    tiles = value.const_value.numpy().copy()
    tiles[1] = 128
    value.const_value = ir.tensor(tiles, name=value.name)


@pytest.mark.parametrize(
    ("graph", "inject_fault", "expected"),
    [
        ("decoder_kv", remove_causal_mask, "causal blocks: a block is not masked causally"),
        ("adapter", increment_position_offset, "positions: at pos_offset 0"),
        ("frontend", return_stale_state, "does not carry conv2_buffer"),
        ("frontend", zero_state_input, "frontend states: the frontend ignores its input states"),
        ("decoder_kv", zero_weight_tile, "stored weights: decoder_kv.ort: "),
    ],
)
def test_injected_fault_in_a_saved_graph_is_reported(
    sdk_export, validator, tmp_path, graph, inject_fault, expected
):
    directory = shutil.copytree(sdk_export, tmp_path / "copy")
    model = load_graph(directory / f"{graph}.ort")
    inject_fault(model)
    save_ort(model, directory / f"{graph}.ort")
    assert expected in format_failures(validator.run(directory))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('"depth" : 2', "would read depth in streaming_config.json as 0"),
        ('"depth":\n2', "would read depth"),
        ('"depth": "2"', "would read depth"),
        ('"depth": 3', "has depth 3, but the model has 2"),
    ],
)
def test_config_is_parsed_as_the_sdk_parses_it(sdk_export, validator, tmp_path, entry, expected):
    directory = shutil.copytree(sdk_export, tmp_path / "copy")
    path = directory / "streaming_config.json"
    path.write_text(path.read_text().replace('"depth": 2', entry))
    assert json.loads(path.read_text()) and expected in format_failures(validator.run(directory))
    with pytest.raises(MoonshineError, match=r"depth|num_layers"):
        open_export(directory)


def test_sensitive_encoder_matmuls_fall_back_to_float(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(
        thresholds, "_INT8_THRESHOLDS", dict.fromkeys(thresholds._INT8_THRESHOLDS, (0.006, 1, 1))
    )
    outcome = export_streaming(
        "tiny-en", options=ExportOptions(checkpoint, tmp_path), client="moonshine"
    )
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    precisions = read_record(outcome.folder).choices.precisions
    in_float = [name for name, precision in precisions.items() if precision == "float"]
    assert len(in_float) > 1 and all(name.startswith("encoder.") for name in in_float)


def test_model_unsupported_by_the_sdk_is_rejected(small_random_weights, tmp_path):
    with pytest.raises(MoonshineError, match="as many encoder layers as decoder layers"):
        export_streaming(
            "tiny-en", stand_in=True, options=ExportOptions(out=tmp_path), client="moonshine"
        )
