"""The parity of each graph of a bundle with PyTorch, in every condition."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...catalog.validation_report import Check, Metric, build_check
from ...graph.dataflow import find_dependents
from ...graph.onnx_file import serialize_model
from ...graph.ort_file import load_graph
from ...runtime.attention.graph_pair import GraphPair
from ...runtime.attention.model import decode_clip
from ...runtime.onnx_engine import OnnxEngine
from ..metrics import compute_relative_error
from ..runner import describe_onnxruntime
from ..scoring import compute_error_rate
from ..thresholds import SOURCE_THRESHOLDS, WORDS_DIFFERING, tighten_thresholds
from .reference import BundleReference, Trace, get_max_tokens, trace_graphs, trace_pytorch

PARITY_CHECK = "agreement with PyTorch"
# Quantization keeps a layer's relative L2 error well below this. A wrong weight exceeds it.
MAX_LAYER_ERROR = 0.3


def check_parity(
    directory: Path,
    encoder: str,
    pairs: Mapping[str, GraphPair],
    is_exact: bool,
    reference: BundleReference,
    is_identical: bool,
) -> Iterator[Check]:
    """`is_identical` means that the graphs were verified to be bit-identical to the source's."""
    first_decoder = next(iter(pairs))
    if not reference.pytorch:
        note = f"PyTorch not run: {reference.pytorch_error}"
        yield Check(PARITY_CHECK, [encoder, *pairs], "not run" if is_exact else "failed", note=note)
        return
    # Both decoders then give the same results.
    pairs = {first_decoder: pairs[first_decoder]} if is_identical else pairs
    results = reference.measure_errors(*pairs.values())
    if is_identical and reference.source.quantized_graphs:
        # The fast profile needs these metrics too, and they are slow to compute.
        reference.source_metrics = results[0] + results[1]
    for name, metrics in zip([encoder, *pairs], results, strict=True):
        metrics, note = _apply_thresholds(metrics, is_exact, reference)
        if name == first_decoder:
            metrics.append(Metric(WORDS_DIFFERING, _compute_wer(pairs[name], reference)))
        if name == encoder and reference.float_error is not None:
            metrics.append(Metric("PyTorch against float graphs", reference.float_error))
        # Locating the first mismatching layer is diagnostic only, and never fails a check.
        if failed := [metric for metric in metrics if metric.is_failed]:
            samples = reference.audio[max(failed, key=lambda m: m.ratio).condition][0]
            note = _locate_error(directory / encoder, pairs.get(name), reference, samples)
        label = f"transformers' Moonshine on {reference.audio_label}"
        runtime = describe_onnxruntime()
        yield build_check(
            PARITY_CHECK, [name], metrics, reference=label, runtime=runtime, note=note
        )


def _apply_thresholds(
    metrics: list[Metric], is_exact: bool, reference: BundleReference
) -> tuple[list[Metric], str]:
    """Return the metrics with this profile's thresholds, and a note that describes them."""
    if not is_exact:
        source = reference.source_metrics
        suffix = " or, where lower, the errors of the source's quantized graphs" if source else ""
        return tighten_thresholds(metrics, source), f"the thresholds are the defaults{suffix}"
    if reference.source.is_published:
        note = "exact copies the published ONNX files, so their errors have no threshold"
        return [replace(metric, threshold=None) for metric in metrics], note
    note = "exact is as accurate as its source graphs, so the thresholds only rule out broken ones"
    return [replace(metric, threshold=SOURCE_THRESHOLDS[metric.name]) for metric in metrics], note


def _locate_error(
    encoder: Path, pair: GraphPair | None, reference: BundleReference, samples: np.ndarray
) -> str:
    if pair is None:
        return find_first_encoder_mismatch(encoder, reference.model, samples)
    expected = trace_pytorch(reference.model, samples, reference.vocab_size, keep_caches=True)
    return find_first_cache_mismatch(trace_graphs(pair, samples, expected.tokens), expected)


def _compute_wer(pair: GraphPair, reference: BundleReference) -> float:
    to_text = reference.source.tokenizer.text
    expected = [to_text(tokens) for _, tokens in reference.forced_inputs]
    actual = [
        to_text(
            decode_clip(pair, samples, reference.vocab_size, get_max_tokens(samples) - 1).tokens
        )
        for samples, _ in reference.forced_inputs
    ]
    return compute_error_rate(expected, actual, reference.source.variant.language)


def find_first_cache_mismatch(actual: Trace, expected: Trace) -> str:
    """Compare the KV caches, which expose every decoder layer without extra graph outputs."""
    for name, tensor in expected.caches.items():
        # A decoder that uses no cross-attention KV cache returns zeros for it.
        if ".encoder." in name and not actual.caches[name].any():
            continue
        if (error := compute_relative_error(actual.caches[name], tensor)) > MAX_LAYER_ERROR:
            layer = name.split(".")[1]
            return f"mismatch at or before decoder layer {layer}: {name} has error {error:.2g}"
    return ""


def find_first_encoder_mismatch(encoder: Path, model: Any, samples: np.ndarray) -> str:
    """Match each PyTorch layer output to the nearest residual Add, whatever its name."""
    audio = torch.tensor(samples)[None]
    states = model.model.encoder(audio, output_hidden_states=True).hidden_states
    graph_model = load_graph(encoder)
    graph = graph_model.graph
    dependents = find_dependents(graph, graph.inputs)
    adds = [n for n in graph if n.op_type == "Add" and all(v in dependents for v in n.inputs)]
    graph.outputs.extend(node.outputs[0] for node in adds)
    feed = {"input_values": samples[None], "attention_mask": np.ones((1, len(samples)), np.int64)}
    actual = OnnxEngine(serialize_model(graph_model), optimize=False).run(feed).values()
    for layer, state in enumerate(states[1:]):
        error = min(compute_relative_error(tensor, state.numpy()) for tensor in actual)
        if error > MAX_LAYER_ERROR / 2:
            suffix = " or the convolutions" if layer == 0 else ""
            return f"first mismatch in encoder layer {layer}{suffix}: relative error {error:.2g}"
    return ""
