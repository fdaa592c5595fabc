"""The checks that a streaming export for Moonshine's SDK must pass, run on its saved files."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.schema import BuildOptions
from ...catalog.validation_report import Check, Metric, ValidationReport, build_check
from ...graph.ort_file import load_graph
from ...runtime.attention.layout import get_attention_names
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.decoding import Decoded, decode_greedily, find_config_mismatch
from ...runtime.engine import Engine
from ...runtime.files import CONFIG_FILE, TOKENIZER_FILE, read_json
from ...runtime.onnx_engine import OnnxEngine
from ...runtime.streaming.contract import (
    FRAME_SECONDS,
    STEP_FRAMES,
    STEP_SAMPLES,
    compute_max_decode_steps,
)
from ...runtime.streaming.model import make_predictor
from ...runtime.streaming.sdk_contract import (
    ADAPTER,
    CHUNK_SAMPLES,
    DECODER,
    FRONTEND,
    SDK_CONFIG_FILE,
    SDK_FILES,
    SDK_GRAPH_FILES,
    SdkConfig,
    get_sdk_streaming_size,
)
from ...runtime.streaming.sdk_model import SdkModel, SdkStream
from ...runtime.streaming.stream import split_into_steps
from ...runtime.targets import Target
from ...runtime.text.tokens import BOS_ID, EOS_ID, STREAMING_TOKEN_RATE
from ..clients.drivers import Request, get_drivers
from ..clients.requirements import MOONSHINE_RELEASE, find_reduced_build_error, find_release_error
from ..clients.sdk_alignment import find_sdk_map_mismatch, read_sdk_heads
from ..clients.transcripts import NO_SPECULATION, ReferenceTranscript, check_client
from ..clips import CLEAN
from ..metrics import TRAILING_TOKENS
from ..pytorch_reference import PyTorchReference
from ..runner import Spec, Stage, describe_onnxruntime, run_stages
from ..thresholds import ErrorAccumulator
from ..weights import find_weight_mismatch
from ..weights.expected import expect_sdk_graph
from .probes import find_causality_error, find_frontend_error, find_position_error
from .references import CheckSegment, References

log = logging.getLogger(__name__)

_CLIENT_CLIPS = 3
_MAX_CLIENT_SAMPLES = 8 * SAMPLE_RATE
# The SDK's VAD reads 512 samples at a time, so it drops nothing of a multiple of this length.
_PADDING_MULTIPLE = 2 * CHUNK_SAMPLES
_REJECTED_TOKENS = [EOS_ID + 3] * 3


@dataclass
class SdkValidator:
    references: References
    options: BuildOptions

    def run(
        self, directory: Path, runtime_config: dict[str, Any] | None = None
    ) -> ValidationReport:
        log.info("Checking the SDK's graphs against transformers")
        stages = _Stages(directory, self.references, self.options.target)
        checks = list(run_stages(directory, stages, describe_onnxruntime()))
        return ValidationReport(checks + self.references.language_checks)


class _Stages:
    def __init__(self, directory: Path, references: References, target: Target) -> None:
        self.directory = directory
        self.references = references
        self.target = target
        self.source = references.source
        self.config = self.source.build_sdk_config()
        self.get_engine: Callable[[str], Engine] = cache(
            lambda graph: OnnxEngine(directory / SDK_GRAPH_FILES[graph], dynamic_shapes=True)
        )

    def __iter__(self) -> Iterator[Stage]:
        tokenizer_path = self.directory / TOKENIZER_FILE
        find_error = partial(self.source.tokenizer.find_file_mismatch, tokenizer_path)
        yield [
            Spec("tokenizer", [TOKENIZER_FILE], find_error),
            Spec(SDK_CONFIG_FILE, [SDK_CONFIG_FILE], self._find_sdk_config_error),
            *_make_graph_specs("the SDK's bindings", self._find_signature_error),
            *_make_graph_specs("reduced build's operators", self._find_operator_error),
        ]
        arguments = (self.config, self.get_engine, next(iter(self.references))[1])
        probes = (
            ("frontend states", FRONTEND, partial(find_frontend_error, *arguments)),
            ("positions", ADAPTER, partial(find_position_error, *arguments)),
            ("causal blocks", DECODER, partial(find_causality_error, *arguments)),
            ("the SDK's attention map", DECODER, self._find_map_error),
        )
        yield [
            Spec(CONFIG_FILE, [CONFIG_FILE], self._find_config_error),
            *_make_graph_specs("stored weights", self._find_weight_error),
            *(Spec(name, [SDK_GRAPH_FILES[graph]], probe) for name, graph, probe in probes),
        ]
        yield self._check_loop()
        yield self._check_clients()

    def _find_sdk_config_error(self) -> str:
        actual = asdict(SdkConfig.read(self.directory / SDK_CONFIG_FILE))
        error = find_config_mismatch(actual, asdict(self.config))
        return error.replace(CONFIG_FILE, SDK_CONFIG_FILE)

    def _find_config_error(self) -> str:
        is_stand_in = self.source.provenance.stand_in is not None
        return find_config_mismatch(SdkModel(self.directory).config, {"stand_in": is_stand_in})

    def _find_signature_error(self, graph: str) -> str:
        engine = self.get_engine(graph)
        return self.config.find_signature_mismatch(graph, (engine.inputs, engine.outputs))

    def _find_operator_error(self, graph: str) -> str:
        model = load_graph(self.directory / SDK_GRAPH_FILES[graph])
        return find_reduced_build_error(model) or find_release_error(model, MOONSHINE_RELEASE)

    def _find_weight_error(self, graph: str) -> str:
        expected = expect_sdk_graph(self.source.model, graph)
        return find_weight_mismatch(self.directory / SDK_GRAPH_FILES[graph], expected)

    def _encode_clip(self, samples: np.ndarray) -> SdkStream:
        stream = SdkStream(self.config, self.get_engine)
        stream.run_frontend(samples)
        stream.flush()
        return stream

    def _find_map_error(self) -> str:
        stream = self._encode_clip(self.references.segments[0].samples)
        result = stream.run_decoder([BOS_ID], 0)
        _, attention = stream.score([BOS_ID], 0)
        names = get_attention_names(self.config.depth)
        if attention is None or not result.keys() >= set(names):
            return "the decoder does not return its attention"
        path = self.directory / CONFIG_FILE
        alignment_heads = read_sdk_heads(read_json(path), path)
        actual = [result[name] for name in names]
        return find_sdk_map_mismatch(actual, attention, alignment_heads, FRAME_SECONDS)

    def _check_loop(self) -> list[Check]:
        results = run_sdk_loop(
            self.config, self.get_engine, self.references, len(self.source.pieces)
        )
        *encoders, decoder = SDK_GRAPH_FILES.values()
        sides = (("memory", encoders, results.memory), ("decoder", [decoder], results.decoder))
        details = {"reference": self.references.label, "runtime": describe_onnxruntime()}
        return [
            build_check(f"closed loop, {side}", files, e.get_metrics(), "", **details)
            for side, files, e in sides
        ]

    def _decode_clip(self, samples: np.ndarray) -> Decoded:
        """Decode a clip as the SDK does in non-streaming mode."""
        token_rate = self.source.variant.tokens_per_second
        max_new_tokens = compute_max_decode_steps(len(samples) / SAMPLE_RATE, token_rate)
        return decode_greedily(make_predictor(self._encode_clip(samples)), max_new_tokens)

    def _check_clients(self) -> list[Check]:
        model = SdkModel(self.directory)
        speech = (
            clip[:_MAX_CLIENT_SAMPLES] for clip in self.references.audio[CLEAN][:_CLIENT_CLIPS]
        )
        padded = (np.pad(clip, (0, -len(clip) % _PADDING_MULTIPLE)) for clip in speech)
        clips = [ReferenceTranscript.from_audio(x, self._decode_clip, model.tokens) for x in padded]
        variant = self.source.variant
        size = get_sdk_streaming_size(variant.name)
        request = Request(self.directory, size, variant.tokens_per_second)
        if variant.tokens_per_second > STREAMING_TOKEN_RATE:
            request = replace(request, options=NO_SPECULATION)
        # A failure is reported under the last file's name.
        files = sorted(SDK_FILES, key=lambda name: name == SDK_GRAPH_FILES[DECODER])
        return [
            check_client(driver, replace(request, live=live), files, clips, model.language)
            for driver in get_drivers(self.target)
            for live in (False, True)
        ]


def _make_graph_specs(name: str, find_error: Callable[[str], str]) -> list[Spec]:
    return [Spec(name, [file], partial(find_error, g)) for g, file in SDK_GRAPH_FILES.items()]


@dataclass
class SdkLoopResults:
    """`memory` covers the first four graphs together, through their cross-attention KV output."""

    memory: ErrorAccumulator = field(default_factory=ErrorAccumulator)
    decoder: ErrorAccumulator = field(default_factory=ErrorAccumulator)

    def get_metrics(self) -> list[Metric]:
        return self.memory.get_metrics() + self.decoder.get_metrics()


def run_sdk_loop(
    config: SdkConfig,
    get_engine: Callable[[str], Engine],
    references: Iterable[tuple[CheckSegment, PyTorchReference]],
    vocab_size: int,
) -> SdkLoopResults:
    results = SdkLoopResults()
    for segment, reference in references:
        stream = SdkStream(config, get_engine)
        max_new_tokens = compute_max_decode_steps(reference.steps * STEP_FRAMES * FRAME_SECONDS)
        text = reference.decode_greedy(max_new_tokens, vocab_size)
        for step, chunk in enumerate(split_into_steps(reference.samples), 1):
            is_last = step == reference.steps
            stream.run_frontend(np.pad(chunk, (0, STEP_SAMPLES - len(chunk))))
            if is_last:
                stream.run_frontend_on_tail()
            stream.encode(is_final=is_last)
            if is_last or step == reference.steps // 2:
                prefix = text[: compute_max_decode_steps(stream.memory_length * FRAME_SECONDS)]
                replay_update(stream, prefix, reference, results.decoder, segment.condition)
        for name, expected in zip("kv", reference.cross_kv, strict=True):
            actual = stream.cross[f"out_{name}_cross"][:, 0]
            results.memory.add_encoded(actual, expected, segment.condition, tensor=name)
    return results


def replay_update(
    stream: SdkStream,
    text: list[int],
    reference: PyTorchReference,
    errors: ErrorAccumulator,
    condition: str,
) -> None:
    """Run a partly rejected draft, the prefill that rebuilds the cache, and then decode steps."""
    tokens = [BOS_ID, *text, *TRAILING_TOKENS]
    expected = reference.score(tokens, stream.memory_length)
    accepted = len(tokens) * 2 // 3
    calls = [("blocks", 0, tokens[:accepted] + _REJECTED_TOKENS), ("blocks", 0, tokens[:accepted])]
    calls += [("single tokens", i, [tokens[i]]) for i in range(accepted, len(tokens))]
    for phase, position, input_ids in calls:
        logits, attention = stream.score(input_ids, position)
        count = min(len(input_ids), accepted)
        rows = slice(position, position + count)
        errors.add_logits(logits[:count], expected.logits[rows], condition, phase)
        if attention is not None:
            layers = np.split(attention[:count].swapaxes(0, 1), stream.config.depth)
            errors.add_attention(layers, expected.cross_attentions[:, :, rows], condition, phase)
