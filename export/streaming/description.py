"""The files that describe a streaming export to anira and to other callers."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.catalog import VECTORS_DIRECTORY, get_anira_model_name
from ...catalog.schema import Record
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.engine import Engine, HookedEngine, Tensors, TensorSpec, describe_signature
from ...runtime.files import CONFIG_FILE, write_json
from ...runtime.streaming.contract import DECODER, ENCODER, STEP_SAMPLES, Contract
from ...runtime.streaming.formats import Format, find_formats
from ...runtime.streaming.model import StreamingModel, build_streaming_config, open_runnable_model
from ...runtime.streaming.stream import Stream, split_into_steps
from ...runtime.text.tokens import BOS_ID
from ...upstream.streaming_source import StreamingSource
from ...validate.clips import load_bundled_clips
from ..alignment_heads import ensure_alignment

_STEP_COUNT = 2
_BLOCK_TOKENS = 3


def describe_streaming(
    directory: Path, source: StreamingSource, contract: Contract, record: Record
) -> Record:
    formats = find_formats(directory, contract)
    config = _build_config(source, contract, formats, record.options.int8)
    write_json(directory / CONFIG_FILE, config)
    if not contract.is_fast:
        for graph in (ENCODER, DECODER):
            description = describe_for_anira(record.directory_name, graph, contract, formats)
            model_name = get_anira_model_name(record.variant, graph)
            write_json(directory / f"{model_name}.model.json", description)
    # An earlier attempt may have recorded the vectors with a format that was then skipped.
    shutil.rmtree(directory / VECTORS_DIRECTORY, ignore_errors=True)
    if model := open_runnable_model(directory, formats):
        write_vectors(directory, model)
        if contract.is_fast and not record.stand_in:
            record = ensure_alignment(record, lambda: model)
            write_json(directory / CONFIG_FILE, model.config | record.choices.get_alignments())
    return replace(record, changes=_list_changes(contract, record.options.int8))


def _list_changes(contract: Contract, int8: bool) -> tuple[str, ...]:
    changes = [
        "The model was rebuilt as an encoder step and a decoder step with tensors of fixed shape."
    ]
    if contract.is_fast:
        changes.append(
            "The encoder caches every layer. The decoder takes blocks and returns its attention."
        )
    if int8:
        changes.append("The weights were quantized to int8.")
    return tuple(changes)


def _build_config(
    source: StreamingSource, contract: Contract, formats: list[Format], int8: bool
) -> dict[str, Any]:
    graphs = {
        name: specs for fmt in formats for name, specs in fmt.get_signatures(contract).items()
    }
    return {
        "format_version": 1,
        "kind": "streaming",
        "variant": source.variant.name,
        "language": source.variant.language,
        **build_streaming_config(contract, int8, source.provenance.stand_in is not None),
        "tokens_per_second": source.variant.tokens_per_second,
        "formats": {
            fmt.name: {graph: fmt.get_path(graph) for graph in fmt.get_signatures(contract)}
            for fmt in formats
        },
        "graphs": {name: describe_signature(specs) for name, specs in graphs.items()},
    }


def describe_for_anira(
    directory_name: str, graph: str, contract: Contract, formats: list[Format]
) -> dict[str, Any]:
    """anira resolves paths from the repository root, and rejects unknown keys."""
    inputs, outputs = contract.get_signatures()[graph]
    states = {spec.name for spec in contract.get_state_specs()} if graph == ENCODER else set()

    def describe_tensor(spec: TensorSpec) -> dict[str, Any]:
        is_state = spec.name.removesuffix("_out") in states
        role = "state" if is_state else "static" if spec.dtype == "int32" else "buffer"
        axes = [list(axis) for axis in zip(_get_axis_tags(spec), spec.shape, strict=True)]
        source = {"state_source": f"{spec.name}_out"} if spec.name in states else {}
        return {"name": spec.name, "dtype": spec.dtype, "role": role, "axes": axes, **source}

    return {
        "models": [
            {"engine": fmt.anira_engine or fmt.engine}
            | ({"provider": fmt.provider} if fmt.provider else {})
            | {"path": f"{directory_name}/{fmt.get_path(graph)}"}
            for fmt in formats
        ],
        "state": "stateful" if states else "stateless",
        "inputs": list(map(describe_tensor, inputs)),
        "outputs": list(map(describe_tensor, outputs)),
    }


def _get_axis_tags(spec: TensorSpec) -> tuple[str, ...]:
    if spec.name == "logits":
        return ("batch", "feature")
    if spec.name.startswith("conv"):
        return ("batch", "feature", "any")
    by_rank = {1: "any", 2: "batch any", 3: "batch any feature", 5: "any batch any any feature"}
    return tuple(by_rank[len(spec.shape)].split())


class _CallRecorder:
    """Saves each call's outputs and its inputs of rank <= 2, which excludes states and caches."""

    def __init__(self, directory: Path, model: StreamingModel) -> None:
        self.directory = directory
        self.model = model
        self.calls: list[dict[str, Any]] = []

    def get_engine(self, graph: str) -> Engine:
        def record_call(feed: Tensors, result: Tensors) -> None:
            inputs = self._save_tensors({name: x for name, x in feed.items() if x.ndim <= 2})
            outputs = self._save_tensors(result)
            self.calls.append({"graph": graph, "inputs": inputs, "outputs": outputs})

        return HookedEngine(self.model.get_engine(graph), record_call)

    def _save_tensors(self, tensors: Tensors) -> dict[str, Any]:
        entries = {}
        for name, tensor in tensors.items():
            if tensor.dtype == np.int32:
                entries[name] = tensor.tolist()
                continue
            array = tensor[:_BLOCK_TOKENS] if name == "logits" else tensor
            entries[name] = {"file": f"{len(self.calls)}-{name}.f32", "shape": array.shape}
            (self.directory / entries[name]["file"]).write_bytes(array.astype("<f4").tobytes())
        return entries


def write_vectors(directory: Path, model: StreamingModel) -> None:
    """Record test vectors for two encoder steps, the flush, a token block and a single token."""
    recorder = _CallRecorder(directory / VECTORS_DIRECTORY, model.to_single_threaded())
    recorder.directory.mkdir()
    stream = Stream(model.contract, model.contract.get_buckets(), recorder.get_engine)
    speech = load_bundled_clips(model.language)[0].samples[SAMPLE_RATE // 4 :]
    for chunk in split_into_steps(speech[: _STEP_COUNT * STEP_SAMPLES]):
        stream.step(chunk)
    stream.flush()
    tokens = [BOS_ID, *range(100, 100 + min(_BLOCK_TOKENS, stream.max_block_size) - 1)]
    tokens = [token % len(model.tokens) for token in tokens]
    logits, _ = stream.score(tokens, 0)
    stream.score([int(logits[-1].argmax())], len(tokens))
    # A block is padded to its graph's block size, and the padding looks like ordinary tokens.
    for call, count in zip(recorder.calls[-2:], (len(tokens), 1), strict=True):
        call["real_tokens"] = count
    manifest = {"made_with": model.format.name, "calls": recorder.calls}
    write_json(recorder.directory / "calls.json", manifest)
