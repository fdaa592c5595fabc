"""The checks that an export of Base or Tiny must pass, run on its saved files."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.schema import BuildOptions
from ...catalog.validation_report import Check, ValidationReport
from ...graph.ort_file import load_graph
from ...runtime.attention.graph_pair import DecoderRun, GraphPair
from ...runtime.attention.layout import LAYER_ATTENTION_PREFIX, get_attention_names
from ...runtime.attention.model import MoonshineAttention, decode_clip, describe_graphs
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.decoding import Decoded, find_config_mismatch
from ...runtime.errors import MoonshineError
from ...runtime.files import CONFIG_FILE, read_json, round_trip_json
from ...runtime.onnx_engine import OnnxEngine
from ...runtime.opening import ClientModel
from ...runtime.targets import Target, get_sdk_size
from ...runtime.text.tokens import BOS_ID, EOS_ID
from ..clients.drivers import Request, get_drivers
from ..clients.requirements import (
    MOONSHINE_RELEASE,
    find_binding_error,
    find_reduced_build_error,
    find_release_error,
    find_sdk_binding_error,
    find_sherpa_binding_error,
    has_built_in_sizes,
)
from ..clients.sdk_alignment import find_sdk_map_mismatch, read_sdk_heads
from ..clients.transcripts import ReferenceTranscript, check_client
from ..clips import CLEAN, check_language
from ..metrics import TRAILING_TOKENS, center_logits, compute_relative_error
from ..runner import Spec, Stage, describe_onnxruntime, make_specs, run_stages
from ..thresholds import LOGITS_ERROR, SOURCE_THRESHOLDS
from ..weights import find_changed_tensor, find_weight_mismatch
from ..weights.expected import expect_bundle_decoder, expect_bundle_encoder
from .parity import check_parity
from .probes import (
    find_batch_dependence,
    find_malformed_attention,
    find_swapped_head,
    find_swapped_layer,
)
from .reference import DECODE_STEPS, PREFILL, BundleReference, Trace, get_max_tokens, trace_graphs

log = logging.getLogger(__name__)

# (batch, length) of the placeholder KV caches in the prefill of Moonshine's SDK and old package.
_PLACEHOLDER_SHAPES = ((1, 1), (0, 1))
_IDENTITY_CLIPS = 3
_MAX_CLIENT_SAMPLES = 10 * SAMPLE_RATE
_OLDER_RUNTIMES = "older runtimes' operators"


@dataclass
class BundleValidator:
    reference: BundleReference
    options: BuildOptions

    def run(
        self, directory: Path, runtime_config: dict[str, Any] | None = None
    ) -> ValidationReport:
        self.reference.load_pytorch()
        log.info("Checking the %s files", " ".join(self.options.name_parts))
        stages = _Stages(directory, self.options.target, self.reference, runtime_config or {})
        checks = list(run_stages(directory, stages, describe_onnxruntime()))
        language = self.reference.source.variant.language
        return ValidationReport(checks + check_language(self.reference.audio, language))


class _Stages:
    def __init__(
        self, directory: Path, target: Target, reference: BundleReference, config: dict[str, Any]
    ) -> None:
        self.directory = directory
        self.target = target
        self.layout = target.layout
        self.decoders = list(target.layout.decoders)
        self.reference = reference
        self.recorded_config = config
        self.is_exact = target.profile == "exact"
        # Such a bundle only has to equal its source graphs, whatever their accuracy.
        self.is_plain_copy = self.is_exact and reference.source.is_published

    def __iter__(self) -> Iterator[Stage]:
        yield [
            *make_specs("tokenizer", self.layout.token_files, self._find_tokenizer_error),
            *make_specs("loads", self.layout.graphs, self._find_load_error),
        ]
        yield make_specs("client bindings", self.decoders, self._find_binding_error)
        yield make_specs("decodes", self.decoders, self._find_decoding_error)
        yield make_specs("attention maps", self.decoders[:1], self._find_attention_error)
        yield self._iter_model_checks()
        yield self._iter_client_checks()

    def _iter_model_checks(self) -> Iterator[Spec | Check]:
        if (self.directory / CONFIG_FILE).exists():
            yield from make_specs(CONFIG_FILE, [CONFIG_FILE], self._find_config_error)
        yield from make_specs("first-call caches", self.decoders, self._find_placeholder_error)
        is_identical = False
        if self.is_exact:
            checks = list(self._run_exact_checks())
            is_identical = not ValidationReport(checks).failures
            yield from checks
        else:
            yield from self._iter_fast_specs()
        encoder = self.layout.encoder
        yield from check_parity(
            self.directory, encoder, self.pairs, self.is_exact, self.reference, is_identical
        )

    def _run_exact_checks(self) -> Iterator[Check]:
        source, graphs = "the source graphs, unoptimized", self.layout.graphs
        specs = make_specs("stored weights", graphs, self._find_changed_tensor, source)
        for name in self.decoders:
            find_error = partial(self._find_identity_error, name)
            specs.append(Spec("identity with the parent", [graphs[0], name], find_error, source))
        specs += make_specs(_OLDER_RUNTIMES, graphs, self._find_release_error)
        for check in run_stages(self.directory, [specs], describe_onnxruntime()):
            is_exempt = self.is_plain_copy and check.name == _OLDER_RUNTIMES
            yield replace(check, status="not run") if is_exempt and check.note else check

    def _iter_fast_specs(self) -> Iterator[Spec]:
        graphs = self.layout.graphs
        if self.reference.model is not None:
            yield from make_specs("stored weights", graphs, self._find_weight_error, "PyTorch's")
        yield from make_specs("batches", self.decoders, self._find_batch_error)
        batched = [name for name in self.decoders if self.pairs[name].takes_frame_counts]
        yield from make_specs("clips of different lengths", batched, self._find_padding_error)
        if self.target.needs_reduced_build:
            yield from make_specs("reduced build's operators", graphs, self._find_operator_error)
        else:
            yield from make_specs(_OLDER_RUNTIMES, graphs, self._find_release_error)

    def _iter_client_checks(self) -> Iterator[Spec | Check]:
        if self.target.has_sdk_map:
            yield from make_specs("the SDK's attention map", self.decoders, self._find_sdk_error)
        yield from make_specs("settings", self.layout.settings, self._find_settings_error)
        if not self.target.drivers:
            return
        model, pair = self._open_model(), self.pairs[self.decoders[0]]
        request = Request(self.directory, get_sdk_size(pair.num_layers), model.token_rate)

        def decode(samples: np.ndarray) -> Decoded:
            return decode_clip(pair, samples, len(model.tokens), get_max_tokens(samples))

        clips = [
            ReferenceTranscript.from_audio(samples[:_MAX_CLIENT_SAMPLES], decode, model.tokens)
            for samples in self.reference.audio[CLEAN]
        ]
        # A failure is reported under the last file's name.
        files = sorted(self.layout.files, key=lambda name: name in self.decoders)
        is_built_in = has_built_in_sizes(pair.num_layers, pair.num_heads, pair.head_size)
        for driver in get_drivers(self.target):
            if driver.has_fixed_sizes and not is_built_in:
                note = f"{driver.name} supports only the dimensions of Base and Tiny"
                yield Check(f"runs in {driver.name}", files, "not run", note=note)
            else:
                yield check_client(driver, request, files, clips, model.language)

    @cached_property
    def pairs(self) -> dict[str, GraphPair]:
        encoder = self.directory / self.layout.encoder
        return {name: GraphPair(encoder, self.directory / name) for name in self.decoders}

    @cached_property
    def sample(self) -> Trace:
        """The trace of the first clip, with one token per call."""
        samples, tokens = self.reference.forced_inputs[0]
        return trace_graphs(self.pairs[self.decoders[0]], samples, tokens + TRAILING_TOKENS)

    def _trace_sample(self, pair: GraphPair, **options: Any) -> Trace:
        sample = self.sample
        return trace_graphs(pair, sample.samples, sample.tokens, hidden=sample.hidden, **options)

    def _run_in_batch(self, pair: GraphPair) -> np.ndarray:
        """Return the sample's logits from a batch of two, with a multi-token prefill."""
        samples, tokens = self.sample.samples, self.sample.tokens
        clips = np.stack([np.roll(samples, len(samples) // 2), samples])
        run = DecoderRun(pair, pair.encode(clips), len(samples))
        return np.concatenate([run.step([part, part])[0][1] for part in (tokens[:-1], tokens[-1:])])

    def _open_model(self) -> MoonshineAttention:
        if not self.target.client:
            return MoonshineAttention(self.directory)
        config = self.recorded_config
        config = config if self.target.owns_config else read_json(self.directory / CONFIG_FILE)
        return ClientModel(self.directory, config | {"client": self.target.client})

    def _find_tokenizer_error(self, name: str) -> str:
        return self.reference.source.tokenizer.find_file_mismatch(self.directory / name)

    def _find_load_error(self, name: str) -> str:
        OnnxEngine(self.directory / name)
        return ""

    def _find_binding_error(self, name: str) -> str:
        pair = self.pairs[name]
        signature = (pair.decoder.inputs, pair.decoder.outputs)
        attention = get_attention_names(pair.num_layers) if name == self.decoders[0] else []
        if self.target.has_sdk_map:
            attention = get_attention_names(pair.num_layers, LAYER_ATTENTION_PREFIX) + attention
        rules = {"sdk": find_sdk_binding_error, "position": find_sherpa_binding_error}
        rule = rules.get(self.target.binding)
        return find_binding_error(*signature, attention) or (rule(*signature) if rule else "")

    def _find_decoding_error(self, name: str) -> str:
        if self._trace_sample(self.pairs[name]).logits.shape[-1] < self.reference.vocab_size:
            return "the tokenizer has more ids than the model's vocab_size; use the checkpoint's"
        if self.is_plain_copy or any(len(tokens) > 1 for _, tokens in self.reference.forced_inputs):
            return ""
        return "the clips gave no tokens; pass speech in the model's language with --audio"

    def _find_config_error(self, _: str) -> str:
        pair = self.pairs[self.decoders[0]]
        expected = describe_graphs(pair, self.reference.vocab_size, self.layout)
        return find_config_mismatch(self._open_model().config, round_trip_json(expected))

    def _find_attention_error(self, name: str) -> str:
        pair = self.pairs[name]
        prefill = self._trace_sample(pair, prefill_only=True)
        # Without PyTorch, the two branches can still be compared with each other.
        expected = next(iter(self.reference.pytorch.values()), [prefill])[0]
        for phase, trace in ((PREFILL, prefill), (DECODE_STEPS, self.sample)):
            error = find_malformed_attention(trace, pair.num_heads)
            if not error:
                attention = [layer[:, : len(expected.tokens)] for layer in trace.attention]
                error = find_swapped_layer(attention, expected.attention)
                # A splice cannot reorder heads, and imprecise source graphs can make two similar.
                if not self.is_exact:
                    error = error or find_swapped_head(attention, expected.attention)
            if error:
                return f"{error} ({phase})"
        return ""

    def _find_placeholder_error(self, name: str) -> str:
        expected = self._trace_sample(self.pairs[name]).logits
        for batch, length in _PLACEHOLDER_SHAPES:
            actual = self._trace_sample(self.pairs[name], placeholder=(batch, length)).logits
            if not np.array_equal(actual, expected):
                return f"caches of batch {batch} and length {length} change the logits"
        return ""

    def _find_batch_error(self, name: str) -> str:
        """Clips in a batch share activation scales, so their logits match only approximately."""
        pair = self.pairs[name]
        actual, expected = self._run_in_batch(pair), self._trace_sample(pair).logits
        error = compute_relative_error(center_logits(actual), center_logits(expected))
        if error <= SOURCE_THRESHOLDS[LOGITS_ERROR]:
            return ""
        return f"a multi-token prefill at batch size 2 has a relative logits error of {error:.2g}"

    def _find_padding_error(self, name: str) -> str:
        pair = self.pairs[name]
        return find_batch_dependence(pair, self._trace_sample(pair, prefill_only=True))

    def _find_identity_error(self, name: str) -> str:
        pairs = (self.pairs[name], self.reference.source_pair)
        runs = [[self._trace_sample(pair, prefill_only=True) for pair in pairs]]
        clips = self.reference.forced_inputs[:_IDENTITY_CLIPS]
        runs += ([trace_graphs(pair, *clip) for pair in pairs] for clip in clips)
        for actual, expected in runs:
            tensors = {"the encoder's output": (actual.hidden, expected.hidden)}
            tensors |= {key: (actual.caches[key], cache) for key, cache in expected.caches.items()}
            tensors["logits"] = (actual.logits, expected.logits)
            for tensor, arrays in tensors.items():
                if not np.array_equal(*arrays):
                    return f"{tensor} differs from the source graph's"
        is_equal = np.array_equal(self._run_in_batch(pairs[0]), self._run_in_batch(pairs[1]))
        return "" if is_equal else "a batch's logits differ from the source graph's"

    def _find_changed_tensor(self, name: str) -> str:
        expected = self.reference.source_tensors[name != self.layout.encoder]
        return find_changed_tensor(self.directory / name, expected)

    def _find_weight_error(self, name: str) -> str:
        build_expected = (
            expect_bundle_encoder if name == self.layout.encoder else expect_bundle_decoder
        )
        return find_weight_mismatch(self.directory / name, build_expected(self.reference.model))

    def _find_release_error(self, name: str) -> str:
        error = find_release_error(load_graph(self.directory / name), MOONSHINE_RELEASE)
        return error and (
            f"{error}, so neither it nor moonshine-voice loads {name}; the fast profile does"
        )

    def _find_operator_error(self, name: str) -> str:
        model = load_graph(self.directory / name)
        return find_reduced_build_error(model) or find_release_error(model, MOONSHINE_RELEASE)

    def _find_sdk_error(self, name: str) -> str:
        pair, model = self.pairs[name], self._open_model()
        heads = read_sdk_heads(model.config, self.directory / CONFIG_FILE)
        outputs = get_attention_names(pair.num_layers)
        run = DecoderRun(pair, self.sample.hidden, len(self.sample.samples))
        for token in self.sample.tokens[:2]:
            actual = pair.decoder.fetch(outputs, run.feed | {"input_ids": np.array([[token]])})
            attention = np.concatenate(run.step([[token]])[1], axis=1)[0].swapaxes(0, 1)
            if error := find_sdk_map_mismatch(actual, attention, heads, model.frame_seconds):
                return error
        return ""

    def _find_settings_error(self, name: str) -> str:
        pair = self.pairs[self.decoders[0]]
        expected = {
            CONFIG_FILE: {
                "model_type": "moonshine",
                "hidden_size": pair.num_heads * pair.head_size,
                "decoder_num_hidden_layers": pair.num_layers,
                "decoder_num_key_value_heads": pair.num_heads,
            },
            "generation_config.json": {"decoder_start_token_id": BOS_ID, "eos_token_id": EOS_ID},
            "preprocessor_config.json": {"sampling_rate": SAMPLE_RATE},
        }.get(name, {})
        if not (self.directory / name).is_file():
            raise MoonshineError(f"{name} is missing")
        actual = dict.fromkeys(expected) | read_json(self.directory / name)
        return find_config_mismatch(actual, expected).replace(CONFIG_FILE, name)
