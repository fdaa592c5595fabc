"""The reference for a bundle: traces of PyTorch and of the source ONNX graphs."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.validation_report import Metric
from ...graph.onnx_file import find_data_files, serialize_model
from ...graph.ort_file import load_graph
from ...runtime.attention.graph_pair import DecoderRun, GraphPair
from ...runtime.attention.layout import get_cache_names
from ...runtime.attention.model import decode_clip
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.errors import MoonshineError
from ...runtime.onnx_engine import OnnxEngine
from ...runtime.text.tokens import BOS_ID, MAX_DEFAULT_TOKEN_RATE, compute_max_new_tokens
from ...surgery.passes.splice import ExposeCrossAttention
from ...upstream.attention_source import AttentionSource, GraphFiles, load_model
from ...upstream.graph_weights import RecoveryError
from ...upstream.weights import WeightsError
from ..clips import Audio, describe_audio
from ..metrics import compute_max_error
from ..pytorch_reference import PyTorchReference
from ..thresholds import ErrorAccumulator
from ..weights import hash_tensors

# Enough for 30 s of English. On degraded audio, any further tokens are repetitions.
_MAX_TOKENS = 160
log = logging.getLogger(__name__)
PREFILL = "first call"
DECODE_STEPS = "later calls"
# Float graphs and the model loaded from them differ only in floating-point summation order.
_FLOAT_GRAPH_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Trace:
    """`tokens` are the inputs, BOS first. `attention` has [heads, tokens, frames] per layer."""

    samples: np.ndarray
    tokens: list[int]
    hidden: np.ndarray
    logits: np.ndarray
    attention: list[np.ndarray]
    caches: dict[str, np.ndarray]


def get_max_tokens(samples: np.ndarray) -> int:
    return min(
        compute_max_new_tokens(len(samples) / SAMPLE_RATE, MAX_DEFAULT_TOKEN_RATE), _MAX_TOKENS
    )


def trace_pytorch(
    model: Any, samples: np.ndarray, vocab_size: int, keep_caches: bool = False
) -> Trace:
    """Decode greedily with transformers' model."""
    reference = PyTorchReference(model, samples)
    tokens = [BOS_ID, *reference.decode_greedy(get_max_tokens(samples) - 1, vocab_size)]
    output = reference.score(tokens)
    attention, caches = list(output.cross_attentions), {}
    if keep_caches:
        layers = zip(*output.self_kv, *output.cross_kv, strict=True)
        tensors = (tensor[None] for layer in layers for tensor in layer)
        caches = dict(zip(get_cache_names("present", len(attention)), tensors, strict=True))
    return Trace(samples, tokens, reference.encoded.numpy(), output.logits, attention, caches)


def trace_graphs(
    pair: GraphPair,
    samples: np.ndarray,
    tokens: list[int],
    *,
    hidden: np.ndarray | None = None,
    prefill_only: bool = False,
    placeholder: tuple[int, int] | None = None,
) -> Trace:
    """Teacher-force `tokens` one per call through the KV cache, or all in the prefill."""
    hidden = pair.encode(samples[None]) if hidden is None else hidden
    run = DecoderRun(pair, hidden, len(samples), placeholder)
    calls = [tokens] if prefill_only else [[token] for token in tokens]
    steps = [run.step([call]) for call in calls]
    logits = np.concatenate([step[0][0] for step in steps])
    layers = range(len(pair.attention_outputs))
    attention = [_concat_attention([step[1][layer] for step in steps]) for layer in layers]
    caches = {name.replace("past_key_values", "present"): run.feed[name] for name in pair.caches}
    return Trace(samples, tokens, hidden, logits, attention, caches)


def _concat_attention(calls: list[np.ndarray]) -> np.ndarray:
    """Concatenate the calls' attention weights. Return an empty array for invalid shapes."""
    if any(call.ndim != 4 or call.shape != calls[0].shape or not call.size for call in calls):
        return np.zeros((0, 0, 0), np.float32)
    return np.concatenate(calls, axis=2)[0]


class BundleReference:
    def __init__(self, source: AttentionSource, audio: Audio) -> None:
        self.source = source
        self.audio = audio
        self.audio_label = describe_audio(audio, source.variant.language)
        self.vocab_size = len(source.pieces)
        self.model: Any = None
        self.pytorch: dict[str, list[Trace]] = {}
        self.float_error: float | None = None
        self.pytorch_error = ""

    def load_pytorch(self) -> None:
        """Run PyTorch, or set `pytorch_error`: the exact profile can be exported without it."""
        if self.model is not None or self.pytorch_error:
            return
        log.info("Running PyTorch on %s", self.audio_label)
        try:
            model = load_model(self.source)
            first_clip = next(iter(self.audio.values()))[0]
            trace = trace_pytorch(model, first_clip, self.vocab_size)
            self.float_error = verify_float_graphs(self.source, trace)
        except MoonshineError as error:
            is_graph_error = (
                isinstance(error, RecoveryError | WeightsError)
                or not self.source.graphs_with_weights
            )
            if self.source.has_pytorch_files or not is_graph_error:
                raise
            # The message goes into validation.json, which contains no local paths.
            self.pytorch_error = str(error).replace(self.source.label, "the checkpoint").rstrip(".")
        else:
            self._trace_clips(model)

    def copy_with_audio(self, audio: Audio) -> BundleReference:
        other = BundleReference(self.source, audio)
        other._trace_clips(self.model)
        return other

    def _trace_clips(self, model: Any) -> None:
        self.model = model
        for condition, clips in self.audio.items():
            self.pytorch[condition] = [trace_pytorch(model, c, self.vocab_size) for c in clips]

    @cached_property
    def forced_inputs(self) -> list[tuple[np.ndarray, list[int]]]:
        """The first condition's clips, each with its tokens for teacher forcing."""
        if self.pytorch:
            return [(trace.samples, trace.tokens) for trace in next(iter(self.pytorch.values()))]
        inputs = []
        for samples in next(iter(self.audio.values())):
            max_tokens = get_max_tokens(samples)
            decoded = decode_clip(self.source_pair, samples, self.vocab_size, max_tokens)
            inputs.append((samples, [BOS_ID, *decoded.tokens]))
        return inputs

    @cached_property
    def source_pair(self) -> GraphPair:
        """The source graphs, unmodified and unoptimized."""
        assert self.source.source_graphs is not None
        return load_unoptimized_pair(self.source.source_graphs)

    @cached_property
    def source_tensors(self) -> list[dict[str, set[bytes]]]:
        """The hashes of the source encoder's and decoder's constants."""
        return list(map(hash_tensors, self.source.source_graphs or ()))

    @cached_property
    def source_metrics(self) -> list[Metric]:
        """The errors of the quantized source graphs against PyTorch."""
        if self.source.quantized_graphs is None:
            return []
        encoder, decoder = map(load_graph, self.source.quantized_graphs)
        spliced = serialize_model(ExposeCrossAttention()(decoder).model)
        pair = GraphPair(serialize_model(encoder), spliced, optimize=False)
        encoder_metrics, decoder_metrics = self.measure_errors(pair)
        return encoder_metrics + decoder_metrics

    def measure_errors(self, *pairs: GraphPair) -> list[list[Metric]]:
        """Return the metrics of the pairs' shared encoder, and then those of each decoder."""
        importance = compute_channel_importance(self.model)
        encoder = ErrorAccumulator()
        decoders = [ErrorAccumulator() for _ in pairs]
        for condition, traces in self.pytorch.items():
            for expected in traces:
                hidden = pairs[0].encode(expected.samples[None])
                encoder.add_encoded(hidden * importance, expected.hidden * importance, condition)
                for pair, errors in zip(pairs, decoders, strict=True):
                    _add_decoder_errors(errors, pair, hidden, expected, condition)
        return [errors.get_metrics() for errors in (encoder, *decoders)]


def compute_channel_importance(model: Any) -> np.ndarray:
    """Return the L2 norm of the cross-attention K and V weights for each encoder channel.

    Errors are weighted by it. Otherwise a few outlier channels with small weights would dominate.
    """
    modules = (layer.encoder_attn for layer in model.model.decoder.layers)
    weights = [proj.weight.numpy() for attn in modules for proj in (attn.k_proj, attn.v_proj)]
    return np.linalg.norm(np.concatenate(weights), axis=0)


def _add_decoder_errors(
    errors: ErrorAccumulator, pair: GraphPair, hidden: np.ndarray, expected: Trace, condition: str
) -> None:
    """Run both branches of a merged decoder, since each has a copy of every node."""
    for phase in (DECODE_STEPS, PREFILL):
        actual = trace_graphs(
            pair, expected.samples, expected.tokens, hidden=hidden, prefill_only=phase == PREFILL
        )
        errors.add_logits(actual.logits, expected.logits, condition, phase)
        if actual.attention:
            errors.add_attention(actual.attention, expected.attention, condition, phase)


def verify_float_graphs(source: AttentionSource, expected: Trace) -> float | None:
    """Return the float graphs' error against `expected`, or None without any. Raise if too high."""
    if source.float_graphs:
        pair = load_unoptimized_pair(source.float_graphs)
        trace = trace_graphs(pair, expected.samples, expected.tokens)
        hidden, logits = trace.hidden, trace.logits
    elif source.unmerged_graphs:
        hidden, logits = _run_unmerged(source.unmerged_graphs, expected)
    else:
        return None
    error = max(
        compute_max_error(hidden, expected.hidden), compute_max_error(logits, expected.logits)
    )
    if not error <= _FLOAT_GRAPH_TOLERANCE:
        raise RecoveryError(
            f"The PyTorch model deviates from the float graphs of {source.label} by {error:.2g}. "
            "Remove whichever of the two is out of date."
        )
    return error


def load_unoptimized_pair(files: GraphFiles) -> GraphPair:
    encoder, decoder = map(_inline_external_data, files)
    return GraphPair(encoder, decoder, optimize=False)


def _run_unmerged(files: GraphFiles, expected: Trace) -> tuple[np.ndarray, np.ndarray]:
    encoder, decoder = (OnnxEngine(_inline_external_data(file), optimize=False) for file in files)
    mask = np.ones((1, len(expected.samples)), np.int64)
    feed = {"input_values": expected.samples[None], "input_ids": np.array([expected.tokens])}
    feed |= {"attention_mask": mask, "encoder_attention_mask": mask}
    (hidden,) = encoder.fetch([encoder.outputs[0].name], feed)
    (logits,) = decoder.fetch(["logits"], feed | {"encoder_hidden_states": hidden})
    return hidden, logits[0]


def _inline_external_data(file: Path) -> Path | bytes:
    """ONNX Runtime rejects external data behind the symlinks of the Hugging Face cache."""
    return serialize_model(load_graph(file)) if find_data_files(file) else file
