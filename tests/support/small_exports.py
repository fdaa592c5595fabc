"""Exports of a few kilobytes: real records, and stub graphs with the real signatures."""

import shutil
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from moonshine_export.catalog.catalog import read_record
from moonshine_export.catalog.identity import Identity, write_license_files
from moonshine_export.catalog.schema import BuildOptions
from moonshine_export.catalog.validation_report import ValidationReport, build_check
from moonshine_export.export.finishing import ExportOptions, write_records
from moonshine_export.export.job import Build, create_record, run_job
from moonshine_export.graph.builder import declare_output, make_value
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import save_ort
from moonshine_export.runtime.attention.layout import get_attention_names, get_cache_names
from moonshine_export.runtime.engine import TensorSpec
from moonshine_export.runtime.files import write_json
from moonshine_export.runtime.streaming.contract import Contract
from moonshine_export.runtime.streaming.formats import ONNX, XNNPACK
from moonshine_export.upstream.provenance import Provenance
from moonshine_export.upstream.tokenizer import build_tokenizer_bin, build_tokens_txt
from moonshine_export.upstream.variants import find_variant
from support.graphs import create_model

PIECES = [b"<unk>", b"<s>", b"</s>", b"a"]


def create_stub_record(job="attention", weights="weights", identity=None, **options):
    source = Provenance(files={"model.safetensors": weights})
    options = BuildOptions(**(options or {"profile": "fast"}))
    return create_record(
        identity or Identity(find_variant(job, "tiny-en"), None, {}), source, options
    )


def write_stub_bundle(parent, profile="fast", weights="weights", identity=None):
    def build_cache_specs(prefix):
        return [TensorSpec(name, "float32", (1, 2, 1, 4)) for name in get_cache_names(prefix, 1)]

    hidden = ("float32", (1, 1, 8))
    encoder = (
        [TensorSpec("input_values", "float32", (1, 1))],
        [TensorSpec("last_hidden_state", *hidden)],
    )
    inputs = [
        TensorSpec("input_ids", "int64", (1, 1)),
        TensorSpec("encoder_hidden_states", *hidden),
    ]
    inputs += [*build_cache_specs("past_key_values"), TensorSpec("use_cache_branch", "bool", (1,))]
    outputs = [TensorSpec("logits", "float32", (1, 1, 4)), *build_cache_specs("present")]
    attentions = [TensorSpec(name, "float32", (1, 2, 1, 1)) for name in get_attention_names(1)]
    graphs = {
        "encoder_model.ort": encoder,
        "decoder_model_merged.ort": (inputs, outputs),
        "decoder_with_attention.ort": (inputs, outputs + attentions),
    }
    record = create_stub_record(weights=weights, identity=identity, profile=profile)
    directory = parent / record.directory_name
    directory.mkdir(parents=True)
    for name, specs in graphs.items():
        save_ort(_build_stub_graph(*specs), directory / name)
    (directory / "tokens.txt").write_bytes(build_tokens_txt(PIECES))
    (directory / "NOTICE").write_text("A notice.")
    sizes = {"num_layers": 1, "num_heads": 2, "head_size": 4, "num_tokens": 4, "min_samples": 895}
    return _write_metadata(directory, record, sizes, graphs, [*graphs, "tokens.txt"], identity)


def write_stub_streaming(parent, contract, identity=None):
    record = create_stub_record("streaming", identity=identity, contract=contract)
    dimensions = Contract(contract, 2, 1, 2, 1, 1, 1, 1, 1, 1, 2, 4)
    directory = parent / record.directory_name
    (directory / "executorch").mkdir(parents=True)
    files = ONNX.list_files(dimensions) + XNNPACK.list_files(dimensions)
    for name in files:
        (directory / name).write_text(name)
    for graph, specs in dimensions.get_signatures().items():
        (directory / ONNX.get_path(graph)).write_bytes(serialize_model(_build_stub_graph(*specs)))
    config = {"kind": "streaming", "max_steps": 31, **dimensions.to_config()}
    return _write_metadata(directory, record, config, dimensions.get_signatures(), files, identity)


def _build_stub_graph(inputs, outputs):
    values = (
        make_value(p.name, ir.DataType.from_numpy(np.dtype(p.dtype)), p.shape) for p in inputs
    )
    model, op = create_model(*values)
    for spec in outputs:
        model.graph.outputs.append(
            declare_output(op.ConstantOfShape(spec.shape), spec.name, spec.shape)
        )
    return model


def _write_metadata(directory, record, config, graphs, checked_files, identity):
    signatures = {
        name: {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}
        for name, (inputs, outputs) in graphs.items()
    }
    write_json(directory / "config.json", config | {"language": "en", "graphs": signatures})
    (directory / "tokenizer.bin").write_bytes(build_tokenizer_bin(PIECES))
    (directory / "LICENSE").write_text("The terms.")
    if identity:
        write_license_files(directory, identity, ["A change."])
    write_records(
        directory, record, ValidationReport([build_check("made by the tests", checked_files)])
    )
    return directory


class StubBuild(Build):
    """A build that copies one of these exports, so that tests can call the real `run_job`."""

    def __init__(self, template):
        self.template = template
        self.validator = SimpleNamespace(run=lambda *_: ValidationReport.read(template))

    def run(self, out, force=False):
        record = read_record(self.template)
        identity = Identity(find_variant(record.job, "tiny-en"), None, {"LICENSE": b"The terms."})
        return run_job(self, record, ExportOptions(out=out, force=force), identity)

    def prepare(self, directory, record, previous):
        records = shutil.ignore_patterns("README.md", "catalog.json", "validation.json")
        shutil.copytree(self.template, directory, ignore=records, dirs_exist_ok=True)
        return record

    def describe(self, directory, record):
        return record

    write_models = describe
