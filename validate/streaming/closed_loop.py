"""Closed-loop parity: stream audio through one format, feeding back its own state."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...runtime.decoding import Prediction, decode_greedily
from ...runtime.engine import Engine, HookedEngine, Tensors
from ...runtime.streaming.contract import (
    CONVOLUTION_HISTORY,
    ENCODER,
    FRAME_SECONDS,
    MAX_STEPS,
    MAX_TOKENS,
    STEP_FRAMES,
    Contract,
    DecoderBucket,
    compute_max_decode_steps,
)
from ...runtime.streaming.stream import Stream, split_into_steps
from ...runtime.text.tokens import BOS_ID, EOS_ID
from ..clips import AUGMENTATIONS, CLEAN
from ..metrics import ChannelErrors, compute_max_error
from ..pytorch_reference import PyTorchReference
from ..thresholds import ErrorAccumulator

FLOAT_TOLERANCE = 1e-4
_POISON_MAGNITUDE = 1e6
# The key for the errors of all decoder buckets together, as a live stream switches between them.
WHOLE_LOOP = "whole loop"


@dataclass
class LoopResults:
    """`first_mismatch` names the first call and tensor that differs from transformers.

    int8 graphs always differ, so they fill `errors` by graph and `channels` by graph and tensor.
    """

    max_errors: dict[str, float] = field(default_factory=lambda: {"encoder": 0.0, "decoder": 0.0})
    errors: dict[str, ErrorAccumulator] = field(
        default_factory=lambda: defaultdict(ErrorAccumulator)
    )
    channels: dict[str, dict[str, ChannelErrors]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(ChannelErrors))
    )
    transcripts: list[tuple[list[int], list[int]]] = field(default_factory=list)
    first_mismatch: str = ""
    calls: int = 0


class ClosedLoop:
    """`exact` applies FLOAT_TOLERANCE to every call. `sparse` decodes less often, for speed."""

    def __init__(
        self,
        contract: Contract,
        buckets: Mapping[str, DecoderBucket],
        engines: Mapping[str, Engine],
        vocab_size: int,
        exact: bool = True,
        sparse: bool = False,
    ) -> None:
        self.contract = contract
        self.buckets = buckets
        self.vocab_size = vocab_size
        self.exact = exact
        self.sparse = sparse
        self.results = LoopResults()
        self.engines = {**engines, ENCODER: HookedEngine(engines[ENCODER], self._compare_step)}

    def run(self, reference: PyTorchReference, label: str, condition: str = CLEAN) -> None:
        self.reference = reference
        self.condition = condition
        # Augmentations only test quantization: the call sequence is the same on any audio.
        is_sparse = self.sparse or condition in AUGMENTATIONS
        draft: list[int] = []
        stream = Stream(self.contract, self.buckets, self.engines.__getitem__)
        for step, chunk in enumerate(split_into_steps(reference.samples)):
            self.call_label = f"{label}, step {step}"
            stream.step(chunk)
            if not is_sparse or step == 0:
                draft = self._decode_and_compare(stream, draft)
            if self.results.first_mismatch:
                return
        self.call_label = f"{label}, flush"
        stream.flush()
        actual = self._decode_and_compare(stream, draft)
        expected = reference.decode_greedy(_get_max_new_tokens(stream), self.vocab_size)
        self._compare_text(actual, expected)
        length = stream.memory_length
        keys, values = (cache[:, :, :length] for cache in stream.caches.read("cross"))
        self.run_each_bucket(reference, label, condition, (keys, values), expected)

    def run_each_bucket(
        self,
        reference: PyTorchReference,
        label: str,
        condition: str,
        memory: tuple[np.ndarray, np.ndarray],
        text: list[int],
    ) -> None:
        """Teacher-force `text` through each bucket alone, with `memory` cut to its capacity."""
        self.reference = reference
        self.condition = condition
        tokens = self._build_forced_tokens(text)
        for graph, bucket in self.buckets.items():
            self.call_label = f"{label}, {graph} alone"
            stream = Stream(self.contract, {graph: bucket}, self.engines.__getitem__)
            stream.append_cross_kv(*(part[:, :, : bucket.frames] for part in memory))
            self._teacher_force(stream, graph, tokens[: bucket.capacity])
            if condition == CLEAN:
                self._check_masking(stream, tokens[:3])

    def _build_forced_tokens(self, text: list[int]) -> list[int]:
        """The longest segment fills the KV cache. int8 error is measured on real `text`."""
        if self.reference.steps < MAX_STEPS:
            return [BOS_ID, *text]
        if text and not self.exact:
            return [BOS_ID, *np.resize(text, MAX_TOKENS - 1).tolist()]
        random_ids = np.random.default_rng(0).integers(EOS_ID + 1, self.vocab_size, MAX_TOKENS - 1)
        return [BOS_ID, *random_ids.tolist()]

    def _compare_step(self, feed: Tensors, result: Tensors) -> None:
        position = int(feed["position"][0])
        length = int(feed["length"][0])
        input_frames = position + self.contract.lookahead + STEP_FRAMES
        # The flush feeds silence past the segment's end, so its states have no reference.
        if input_frames <= length and self.exact:
            frontend = self.reference.frontend
            for name, per_frame in (("conv1", 4), ("conv2", 2)):
                expected = frontend[name][: input_frames * per_frame][-CONVOLUTION_HISTORY:]
                output = f"{name}_buffer_out"
                self._compare_tensor("encoder", output, result[output][0].T, expected)
            if "features_out" in result:
                actual = result["features_out"][0][-input_frames:]
                expected = frontend["features"][:input_frames][-len(actual) :]
                self._compare_tensor("encoder", "features_out", actual, expected)
        start, end = max(position, 0), min(position + STEP_FRAMES, length)
        names = ("k_cross", "v_cross") if end > start else ()
        for name, tensor in zip(names, self.reference.cross_kv, strict=False):
            actual = result[name][:, 0, :, start - position : end - position]
            expected = tensor[:, :, start:end]
            if self.exact:
                self._compare_tensor("encoder", name, actual, expected)
            else:
                errors = self.results.errors[ENCODER]
                errors.add_encoded(actual, expected, self.condition, tensor=name)
                channel_errors = self.results.channels[ENCODER][name]
                channel_errors.add(_to_time_major(actual), _to_time_major(expected))
        self.results.calls += 1

    def _decode_and_compare(self, stream: Stream, draft: list[int]) -> list[int]:
        logits: dict[int, np.ndarray] = {}

        def predict(tokens: list[int], position: int) -> Prediction:
            scores, attention = self._run_block(stream, tokens, position)
            logits.update(enumerate(scores, position))
            return Prediction(scores[:, : self.vocab_size].argmax(axis=1).tolist(), attention)

        max_new_tokens = _get_max_new_tokens(stream)
        decoded = decode_greedily(predict, max_new_tokens, block=stream.max_block_size, draft=draft)
        input_ids = [BOS_ID, *decoded.tokens][:max_new_tokens]
        scores = [logits[index] for index in range(len(input_ids))]
        self._compare_tokens(stream, WHOLE_LOOP, input_ids, scores, decoded.attention)
        return decoded.tokens

    def _teacher_force(self, stream: Stream, graph: str, tokens: list[int]) -> None:
        logits: list[np.ndarray] = []
        attention: list[np.ndarray] = []
        block = stream.max_block_size
        for position in range(0, len(tokens), block):
            scores, weights = self._run_block(stream, tokens[position : position + block], position)
            logits.extend(scores)
            attention.extend(() if weights is None else weights)
        self._compare_tokens(stream, graph, tokens, logits, attention)

    def _run_block(
        self, stream: Stream, tokens: list[int], position: int
    ) -> tuple[np.ndarray, Any]:
        self.results.calls += 1
        return stream.score(tokens, position)

    def _compare_tokens(
        self,
        stream: Stream,
        graph: str,
        tokens: list[int],
        logits: list[np.ndarray],
        attention: list[np.ndarray],
    ) -> None:
        expected = self.reference.score(tokens, stream.memory_length)
        keys, values = (cache[:, :, : len(tokens)] for cache in stream.caches.read("self"))
        weights = expected.cross_attentions
        if not self.exact:
            errors = self.results.errors[graph]
            errors.add_logits(np.stack(logits), expected.logits, self.condition)
            actual = np.stack(attention, axis=1).reshape(weights.shape)
            errors.add_attention(actual, weights, self.condition)
            channels = self.results.channels[graph]
            channels["logits"].add(np.stack(logits), expected.logits)
            channels["k_new"].add(_to_time_major(keys), _to_time_major(expected.self_kv[0]))
            channels["v_new"].add(_to_time_major(values), _to_time_major(expected.self_kv[1]))
            return
        weights = weights.reshape(-1, len(tokens), stream.memory_length)
        expected_keys, expected_values = expected.self_kv
        for i in range(len(tokens)):
            compare = partial(self._compare_tensor, "decoder", suffix=f", position {i}")
            compare("k_new", keys[:, :, i], expected_keys[:, :, i])
            compare("v_new", values[:, :, i], expected_values[:, :, i])
            compare("logits", logits[i], expected.logits[i])
            if attention:
                compare("cross_attentions", attention[i], weights[:, i])

    def _compare_text(self, actual: list[int], expected: list[int]) -> None:
        self.results.transcripts.append((actual, expected))
        if actual == expected or not self.exact:
            return
        pairs = zip([*actual, EOS_ID], [*expected, EOS_ID], strict=False)
        index, actual_id, expected_id = next((i, a, b) for i, (a, b) in enumerate(pairs) if a != b)
        frames = STEP_FRAMES * self.reference.steps
        logits = self.reference.score([BOS_ID, *expected[:index]], frames).logits[-1]
        # Two logits can tie within floating-point error, and then either token is correct.
        if logits[expected_id] - logits[actual_id] > FLOAT_TOLERANCE * (1 + np.abs(logits).max()):
            self._record_mismatch(f"the text differs from transformers' at token {index}")

    def _check_masking(self, stream: Stream, tokens: list[int]) -> None:
        """Fill the unused KV cache positions with large values: the logits must not change."""
        last = len(tokens) - 1
        for position in range(last):
            stream.score(tokens[position : position + 1], position)
        expected = stream.score(tokens[last:], last)[0].copy()
        rng = np.random.default_rng(0)
        for cache_name, length in (("self", last), ("cross", stream.memory_length)):
            for cache in stream.caches.read(cache_name):
                unused = cache[:, :, length:]
                unused[:] = rng.uniform(-_POISON_MAGNITUDE, _POISON_MAGNITUDE, unused.shape)
        if not np.array_equal(stream.score(tokens[last:], last)[0], expected):
            self._record_mismatch("values in unused cache positions change the logits")

    def _compare_tensor(
        self, graph: str, tensor: str, actual: np.ndarray, expected: np.ndarray, suffix: str = ""
    ) -> None:
        error = compute_max_error(actual, expected)
        self.results.max_errors[graph] = max(self.results.max_errors[graph], error)
        if error > FLOAT_TOLERANCE:
            pairs = zip(actual, expected, strict=False) if actual.ndim > 2 else ()
            layers = [i for i, p in enumerate(pairs) if compute_max_error(*p) > FLOAT_TOLERANCE]
            layer = f", first in layer {layers[0]}" if layers else ""
            self._record_mismatch(f"the {graph}'s {tensor} has error {error:.2g}{layer}", suffix)

    def _record_mismatch(self, message: str, suffix: str = "") -> None:
        if not self.results.first_mismatch:
            self.results.first_mismatch = f"{self.call_label}{suffix}: {message}"


def _get_max_new_tokens(stream: Stream) -> int:
    return compute_max_decode_steps(stream.memory_length * FRAME_SECONDS)


def _to_time_major(cache: np.ndarray) -> np.ndarray:
    """Reshape `cache` [layers, heads, time, head_dim] to [time, channels]."""
    return np.moveaxis(cache, 2, 0).reshape(cache.shape[2], -1)
