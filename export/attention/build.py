"""Building the targets of Base and Tiny: both profiles, and the files for each client."""

import json
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ...catalog.schema import Choices, Record
from ...graph.onnx_file import serialize_model
from ...graph.ort_file import load_graph, save_ort
from ...runtime.attention.graph_pair import GraphPair
from ...runtime.attention.layout import (
    ATTENTION_DECODER_FILE,
    ATTENTION_PREFIX,
    ENCODER_FILE,
    PLAIN_DECODER_FILE,
    SCRIPT_FILE,
    TOKENS_FILE,
)
from ...runtime.attention.model import MoonshineAttention, describe_graphs
from ...runtime.audio.samples import SAMPLE_RATE, write_wav
from ...runtime.decoding import AlignmentHeads
from ...runtime.errors import MoonshineError
from ...runtime.files import CONFIG_FILE, write_json
from ...runtime.targets import TOKENIZER_JSON
from ...runtime.text.tokens import BOS_ID, EOS_ID, EXTRA_TOKENS, Tokens, parse_token_rate
from ...runtime.transcript.options import DEFAULT_CHUNK_SECONDS
from ...surgery.passes.local_scales import CopyScalesIntoBranches
from ...surgery.passes.splice import ExposeCrossAttention
from ...upstream.attention_source import AttentionSource, GraphFiles
from ...upstream.tokenizer import SourceTokenizer, build_tokenizer_bin, build_tokens_txt
from ...upstream.weights import ModelDimensions
from ...validate.attention.check import BundleValidator
from ...validate.clients.requirements import has_built_in_sizes
from ...validate.clips import load_bundled_clips
from ..alignment_heads import ensure_alignment, ensure_sdk_alignment, to_alignment_heads
from ..finishing import store_runtime_config
from ..graphs.sdk_map import SDK_MAP_CHANGE, add_sdk_map
from ..job import Build
from .fast import FastGraphs
from .script import assemble_script

log = logging.getLogger(__name__)

_ATTENTION_CHANGE = (
    "The decoder also returns each layer's cross-attention, as cross_attentions.{i}."
)


class _BundleBuild(Build):
    changes: tuple[str, ...]

    def __init__(self, validator: BundleValidator, predecessor: Build | None = None) -> None:
        """`predecessor` built another target from the same source, and its work is reused."""
        self.validator = validator
        self.reference = validator.reference
        self.source = validator.reference.source
        self.target = validator.options.target
        self.predecessor = predecessor

    def prepare(self, directory: Path, record: Record, previous: Path | None) -> Record:
        log.info("Building %s", record.directory_name)
        for name in self.target.layout.token_files:
            (directory / name).write_bytes(_serialize_tokenizer(name, self.source.tokenizer))
        if sample_file := self.target.sample_file:
            (directory / sample_file).parent.mkdir(exist_ok=True)
            clip = load_bundled_clips(self.source.variant.language)[0]
            write_wav(directory / sample_file, clip.samples)
        if not self.target.client:
            (directory / SCRIPT_FILE).write_bytes(assemble_script().encode())
        return record

    def describe(self, directory: Path, record: Record) -> Record:
        """The runtime config is read from the saved graphs."""
        layout, variant = self.target.layout, self.source.variant
        pair = GraphPair(directory / layout.encoder, directory / layout.decoders[0])
        config = {
            "format_version": 1,
            "kind": "attention-bundle",
            "variant": variant.name,
            "profile": self.target.profile,
            "language": variant.language,
            **describe_graphs(pair, len(self.source.pieces), layout),
            "defaults": {
                "method": "calibrated",
                "tokens_per_second": variant.tokens_per_second,
                "extra_tokens": EXTRA_TOKENS,
                "max_chunk_seconds": DEFAULT_CHUNK_SECONDS,
            },
            **({"client": self.target.client} if self.target.client else {}),
        }
        record = ensure_alignment(record, lambda: _LoadedBundle(pair, self.source))
        record = store_runtime_config(directory, record, config | record.choices.get_alignments())
        last_change = SDK_MAP_CHANGE if self.target.has_sdk_map else _ATTENTION_CHANGE
        return replace(record, changes=(*self.changes, last_change))


class ExactBuild(_BundleBuild):
    changes = ("The source graphs were converted to ONNX Runtime's .ort format, unoptimized.",)

    def write_models(self, directory: Path, record: Record) -> Record:
        assert self.source.source_graphs is not None
        save_exact(directory, self.source.source_graphs)
        return record


class FusedBuild(_BundleBuild):
    changes = (
        "The graphs were rebuilt from the float weights with fused operators.",
        "The weights were equalized per channel and quantized to int8.",
    )
    # The choices that this build measured, which later builds from the same source reuse.
    measured = Choices()
    _requested = Choices()

    @cached_property
    def graphs(self) -> FastGraphs:
        is_shared = isinstance(self.predecessor, FusedBuild)
        return self.predecessor.graphs if is_shared else FastGraphs(self.reference)  # type: ignore

    def prepare(self, directory: Path, record: Record, previous: Path | None) -> Record:
        self.quantizer = self.graphs
        dimensions = self.graphs.dimensions
        sizes = (dimensions.num_layers, dimensions.num_heads, dimensions.head_size)
        if self.target.binding == "sdk" and not has_built_in_sizes(*sizes):
            raise MoonshineError(
                "Moonshine's SDK takes only models of Base's or Tiny's size, and this decoder has "
                "{} layers of {} heads of size {}. Choose another client.".format(*sizes)
            )
        for name in self.target.layout.settings:
            write_json(directory / name, _build_transformers_js_settings(dimensions)[name])
        if isinstance(self.predecessor, FusedBuild):
            self.measured = self.predecessor.measured
        self._requested = record.choices
        precisions = self._requested.precisions or self.measured.precisions
        record = record.with_choices(precisions=self.graphs.configure(precisions).precisions)
        return super().prepare(directory, record, previous)

    def write_models(self, directory: Path, record: Record) -> Record:
        layout, config = self.target.layout, self.graphs.configure(record.choices.precisions)
        _save_model(self.graphs.build_encoder(config), directory / layout.encoder)
        if config.precisions == self.measured.precisions and not self._requested.alignment:
            record = record.with_choices(self.measured.alignment)
        for name, spec in zip(layout.decoders, self.target.decoders, strict=True):
            decoder = self.graphs.build_decoder(spec, config)
            if self.target.has_sdk_map:
                pair = GraphPair(directory / layout.encoder, serialize_model(decoder), 0, False)
                record = ensure_sdk_alignment(record, _LoadedBundle(pair, self.source))
                heads = to_alignment_heads(record.choices.client_alignment)
                add_sdk_map(decoder, heads, MoonshineAttention.frame_seconds)
            _save_model(decoder, directory / name)
        return record

    def describe(self, directory: Path, record: Record) -> Record:
        record = super().describe(directory, record)
        if self._requested == Choices():
            self.measured = record.choices
        return record


class _LoadedBundle(MoonshineAttention):
    """A model over loaded graphs, for use before config.json exists."""

    def __init__(self, pair: GraphPair, source: AttentionSource) -> None:
        self.tokens = Tokens(source.label, source.pieces)
        self.language = source.variant.language
        self.token_rate = parse_token_rate(source.variant.tokens_per_second, self.language)
        self.alignment_heads = AlignmentHeads()
        self._pair = pair

    def get_graphs(self) -> GraphPair:
        return self._pair


def save_exact(directory: Path, source_graphs: GraphFiles) -> None:
    encoder, decoder = map(load_graph, source_graphs)
    if any(f"{value.name}".startswith(ATTENTION_PREFIX) for value in decoder.graph.outputs):
        raise MoonshineError(f"{source_graphs[1]} already has attention outputs. Use it as is.")
    decoder = CopyScalesIntoBranches()(decoder).model
    save_ort(encoder, directory / ENCODER_FILE)
    save_ort(decoder, directory / PLAIN_DECODER_FILE)
    save_ort(ExposeCrossAttention()(decoder).model, directory / ATTENTION_DECODER_FILE)


def _save_model(model: ir.Model, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".ort":
        save_ort(model, path)
    else:
        path.write_bytes(serialize_model(model))


def _serialize_tokenizer(name: str, tokenizer: SourceTokenizer) -> bytes:
    if name == TOKENIZER_JSON:
        # Omitting indentation halves the download size.
        return json.dumps(tokenizer.to_json(), ensure_ascii=False, separators=(",", ":")).encode()
    return (build_tokens_txt if name == TOKENS_FILE else build_tokenizer_bin)(tokenizer.pieces)


def _build_transformers_js_settings(dimensions: ModelDimensions) -> dict[str, dict[str, Any]]:
    ids = {"bos_token_id": BOS_ID, "decoder_start_token_id": BOS_ID}
    ids |= {"eos_token_id": EOS_ID, "pad_token_id": EOS_ID}
    return {
        CONFIG_FILE: {
            "model_type": "moonshine",
            "architectures": ["MoonshineForConditionalGeneration"],
            "is_encoder_decoder": True,
            "vocab_size": dimensions.vocab_size,
            "hidden_size": dimensions.hidden_size,
            "encoder_num_hidden_layers": dimensions.encoder_layers,
            "encoder_num_attention_heads": dimensions.encoder_heads,
            "encoder_num_key_value_heads": dimensions.encoder_heads,
            "decoder_num_hidden_layers": dimensions.num_layers,
            "decoder_num_attention_heads": dimensions.num_heads,
            "decoder_num_key_value_heads": dimensions.num_heads,
            **ids,
            # Outside a browser, Transformers.js would default to float graphs.
            "transformers.js_config": {"dtype": "q8"},
        },
        "generation_config.json": ids,
        "preprocessor_config.json": {
            "feature_extractor_type": "MoonshineFeatureExtractor",
            "processor_class": "MoonshineProcessor",
            "sampling_rate": SAMPLE_RATE,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            # True would strip the space before French punctuation, which no other client does.
            "clean_up_tokenization_spaces": False,
        },
    }
