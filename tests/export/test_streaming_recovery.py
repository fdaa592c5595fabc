"""Streaming exports with outlier weights, failing formats and missing converters."""

import shutil
import sys

import pytest

from moonshine_export import ExportOptions, MoonshineError, export_streaming, verify
from moonshine_export.catalog.catalog import read_record
from moonshine_export.export.streaming import build, pipeline
from moonshine_export.export.streaming.quantization import DEFAULT_PRECISIONS
from moonshine_export.runtime.streaming.formats import ONNX
from moonshine_export.tools.measure_streaming_decoder import RealDecoder
from moonshine_export.upstream import stand_in
from moonshine_export.upstream import streaming_source as source
from moonshine_export.validate.thresholds import INT8_METRICS
from support.programs import format_failures


def inject_outlier_channels(monkeypatch, producer, consumer, ratio):
    """Multiply every tenth output channel of `producer` by `ratio`, and divide `consumer`'s."""
    build_weights = source.build_stand_in_weights

    def build_outlier_weights(config):
        weights = build_weights(config)
        for name, tensor in weights.items():
            if producer in name:
                tensor[::10] *= ratio
            elif consumer in name and tensor.ndim > 1:
                tensor[:, ::10] /= ratio
        return weights

    monkeypatch.setattr(source, "build_stand_in_weights", build_outlier_weights)


def test_frontend_is_equalized_and_a_sensitive_matmul_falls_back_to_float(
    small_random_weights, single_bucket, monkeypatch, tmp_path
):
    monkeypatch.setitem(stand_in.SIZES, "tiny", stand_in.StandInDimensions(40, 32, 1, 2, 16, 0.5))
    monkeypatch.setattr(source, "build_stand_in_config", stand_in.build_stand_in_config)
    inject_outlier_channels(monkeypatch, "embedder.linear", "embedder.conv1", 17)
    inject_outlier_channels(monkeypatch, "embedder.conv1", "embedder.conv2", 17)
    # Channel equalization does not apply after a GELU.
    inject_outlier_channels(
        monkeypatch, "encoder.layers.0.mlp.fc1", "encoder.layers.0.mlp.fc2", 300
    )
    options = ExportOptions(out=tmp_path)
    outcome = export_streaming("tiny-de", int8=True, stand_in=True, options=options)
    assert outcome.passed, format_failures(outcome.verdict)
    fallback = {"encoder.layers.0.fc2": "float"}
    assert read_record(outcome.folder).choices.precisions == DEFAULT_PRECISIONS | fallback
    encoders = [check for check in outcome.verdict.checks if check.name.endswith(" encoder")]
    assert [check.figures["encoder error (clean)"] < 0.03 for check in encoders] == [True, True]


def test_trained_tiny_decoder_meets_the_int8_thresholds(tiny_source, clips):
    metrics = RealDecoder("tiny-en", clips[6:8]).measure(ONNX, int8=True)
    errors = [metric for metric in metrics if metric.name in INT8_METRICS]
    assert len(errors) == 14 and all(0 < error.value <= error.threshold for error in errors)
    values = {metric.name: metric.value for metric in metrics}
    assert values["words differing"] < 0.1 and values["word error rate"] < 0.1


def test_passing_formats_are_committed_and_failed_ones_reported(checkpoint, monkeypatch, tmp_path):
    get_exporter = build.get_exporter

    def write_and_raise(lowering):
        lowering.get_path("encoder").write_text("half a file")
        raise KeyError("no such operator")

    def write_truncated(lowering):
        get_exporter(lowering.format)(lowering)
        lowering.get_path("decoder").write_bytes(b"cut")

    writers = {"onnx": write_truncated, "xnnpack": write_and_raise}
    monkeypatch.setattr(
        build, "get_exporter", lambda fmt: writers.get(fmt.name) or get_exporter(fmt)
    )
    options = ExportOptions(checkpoint, tmp_path)
    outcome = export_streaming("tiny-en", ["onnx", "xnnpack", "mlpackage"], options=options)
    assert not outcome.passed and outcome.verdict.passed
    assert "xnnpack failed: its converter raised 'no such operator'" in outcome.error
    assert (
        "onnx failed: onnx loads and runs: ONNX Runtime cannot load decoder.onnx" in outcome.error
    )
    assert verify(outcome.folder) == []
    remaining = {path.name for path in outcome.folder.iterdir()}
    assert "coreml" in remaining and not remaining & {"executorch", "encoder.onnx", "vectors"}

    before = (outcome.folder / "catalog.json").read_bytes()
    assert "no such operator" in export_streaming("tiny-en", "xnnpack", options=options).error
    assert (outcome.folder / "catalog.json").read_bytes() == before


def test_unbuilt_and_failed_formats_keep_their_previous_files(
    anira_export, checkpoint, monkeypatch, tmp_path
):
    directory = shutil.copytree(anira_export, tmp_path / "streaming/tiny-en")
    get_exporter = build.get_exporter
    monkeypatch.setattr(
        build, "get_exporter", lambda fmt: get_exporter(fmt) if fmt is ONNX else 1 / 0
    )
    options = ExportOptions(checkpoint, tmp_path)
    assert (
        "xnnpack failed" in export_streaming("tiny-en", ["onnx", "xnnpack"], options=options).error
    )
    assert (directory / "catalog.json").read_text() == (anira_export / "catalog.json").read_text()


def test_without_the_native_parts_of_coremltools_the_other_formats_are_built(monkeypatch, caplog):
    for name in ("libmilstoragepython", "libmodelpackage"):
        monkeypatch.setitem(sys.modules, f"coremltools.{name}", None)
    with caplog.at_level("INFO", "moonshine_export"):
        assert [fmt.name for fmt in pipeline._select_formats([], False)] == ["onnx", "xnnpack"]
    assert "Not building mlpackage" in caplog.text
    with pytest.raises(MoonshineError, match="no build for this system"):
        export_streaming("tiny-en", ["mlpackage"])
