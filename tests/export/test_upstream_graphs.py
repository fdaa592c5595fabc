"""`--with-upstream`, on moonshine-voice's own export, laid out as the published graphs are."""

import hashlib

import onnx_ir as ir

from moonshine_export.catalog.validation_report import ValidationReport
from moonshine_export.export.finishing import ExportOptions
from moonshine_export.export.streaming.pipeline import export_streaming
from moonshine_export.graph.builder import declare_output, make_value
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.runtime.streaming.sdk_contract import SDK_GRAPHS
from moonshine_export.upstream import moonshine_graphs
from moonshine_export.upstream.streaming_source import open_streaming_source
from moonshine_export.upstream.variants import find_variant
from moonshine_export.validate.streaming.moonshine_graphs import export_five_graphs
from support.graphs import FLOAT, create_model
from support.programs import format_failures


def split_off_weights(frontend):
    """Turn `frontend`'s weights into inputs, and return an input-free graph that outputs them."""
    weights, op = create_model()
    for name, value in list(frontend.graph.initializers.items()):
        if value.dtype == FLOAT and value.const_value.size > 999:
            array = value.const_value.numpy()
            weights.graph.outputs.append(declare_output(op.Identity(array), name, array.shape))
            del frontend.graph.initializers[name]
            frontend.graph.inputs.append(make_value(name, FLOAT, array.shape))
            ir.convenience.replace_all_uses_with(value, frontend.graph.inputs[-1])
    assert weights.graph.outputs
    return weights


def build_published_files(checkpoint, directory):
    source = open_streaming_source(find_variant("streaming", "tiny-en"), str(checkpoint), False)
    export_five_graphs(source, directory)
    graphs = {name: load_graph(directory / f"{name}.onnx") for name in SDK_GRAPHS}
    graphs["frontend.weights"] = split_off_weights(graphs["frontend"])
    graphs["frontend.model"] = graphs.pop("frontend")
    for name, model in graphs.items():
        save_ort(model, directory / f"{name}.ort")
    return {name: (directory / name).read_bytes() for name in moonshine_graphs.SHA256["tiny-en"]}


def test_published_graphs_are_copied_unchanged_and_validated(
    local_hub, checkpoint, monkeypatch, tmp_path
):
    files = build_published_files(checkpoint, tmp_path / "graphs")
    # This variant pins no revision, so the mock may serve the small model under its name.
    model = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    local_hub.add("moonshine-ai/moonshine-streaming-tiny-zh", model)
    local_hub.plain_files |= {f"/model/tiny-streaming-zh/r/{n}": b for n, b in files.items()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(moonshine_graphs, "CDN", local_hub.url)
    monkeypatch.setitem(moonshine_graphs._RELEASES, "zh", "r")
    monkeypatch.setitem(moonshine_graphs.SHA256, "tiny-zh", hashes)

    options = ExportOptions(out=tmp_path)
    outcome = export_streaming("tiny-zh", ["onnx"], with_upstream=True, options=options)
    assert outcome.passed, format_failures(outcome.verdict)
    assert {p.name: p.read_bytes() for p in (outcome.folder / "upstream").iterdir()} == files
    for check in ValidationReport.read(outcome.folder).checks[-2:]:
        assert "published graphs" in check.reference
        assert check.figures["logits error"] < 1e-4
