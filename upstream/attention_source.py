"""Open a non-streaming checkpoint, which has ONNX graphs, PyTorch weights or both."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..graph.onnx_file import find_data_files
from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import DATA_SUFFIXES, AnyPath
from .adapter import Adapter
from .checkpoint import build_missing_weights_error, open_checkpoint
from .download import Snapshot, fetch_snapshot
from .graph_weights import recover_weights
from .provenance import Provenance
from .tokenizer import SourceTokenizer, find_tokenizer, read_tokenizer
from .variants import ENGLISH_VOCAB_SIZE, Variant
from .weights import (
    CHECKPOINT_PATTERNS,
    build_model,
    find_weight_files,
    read_config,
    read_weights,
    require_decoder_settings,
    require_settings,
)

GraphFiles = tuple[Path, Path]

# Path templates. {graph} is the name of the encoder or of the decoder.
_FLOAT_LAYOUTS = (
    "onnx/{graph}.onnx",
    "onnx/merged/{size}/float/{graph}.onnx",
    "float/{graph}.onnx",
    "{graph}.onnx",
)
_QUANTIZED_LAYOUTS = (
    "onnx/{graph}_quantized.onnx",
    "onnx/merged/{size}/quantized/{graph}.onnx",
    "quantized/{graph}.onnx",
    "{graph}_quantized.onnx",
    "{graph}.ort",
)
_MERGED = ("encoder_model", "decoder_model_merged")
_UNMERGED = ("encoder_model", "decoder_model")
DOWNLOAD_HINT = "If you have the files, pass CHECKPOINT=DIR to make, or --checkpoint DIR."


@dataclass(frozen=True)
class AttentionSource:
    """`unmerged_graphs` only supply weights. With an `adapter`, `base` supplies them."""

    variant: Variant
    snapshot: Snapshot
    float_graphs: GraphFiles | None
    quantized_graphs: GraphFiles | None
    weights: Snapshot | None
    tokenizer: SourceTokenizer
    has_fallback_tokenizer: bool
    provenance: Provenance
    unmerged_graphs: GraphFiles | None = None
    adapter: Adapter | None = None
    base: AttentionSource | None = None

    @property
    def label(self) -> str:
        return self.snapshot.label

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot, *(self.base.snapshots if self.base else ())]

    @property
    def graphs_with_weights(self) -> GraphFiles | None:
        return self.float_graphs or self.unmerged_graphs

    @property
    def has_pytorch_files(self) -> bool:
        return bool(self.weights or self.adapter)

    @property
    def pieces(self) -> list[bytes]:
        return self.tokenizer.pieces

    @property
    def is_published(self) -> bool:
        return self.provenance.repo == self.variant.source.repo

    @property
    def source_graphs(self) -> GraphFiles | None:
        """The graphs that the exact profile reproduces."""
        return self.quantized_graphs or self.float_graphs


def open_source(
    variant: Variant, checkpoint: AnyPath | None = None, weights: AnyPath | None = None
) -> AttentionSource:
    """`weights` names PyTorch weights for a checkpoint that has only quantized graphs."""
    patterns = _build_patterns(_FLOAT_LAYOUTS + _QUANTIZED_LAYOUTS, variant)
    patterns += CHECKPOINT_PATTERNS
    snapshot = open_checkpoint(variant.source, checkpoint, patterns, DOWNLOAD_HINT)
    if adapter := Adapter.find(snapshot):
        if weights is not None:
            raise UsageError("An adapter specifies its base model. Omit --weights.")
        return _open_adapter_source(variant, adapter)
    directory = snapshot.directory
    floats = _find_graphs(directory, _FLOAT_LAYOUTS, variant)
    quantized = _find_graphs(directory, _QUANTIZED_LAYOUTS, variant)
    pytorch = snapshot if find_weight_files(directory) else None
    unmerged = None if floats or pytorch else _fetch_unmerged_graphs(snapshot, variant)
    graphs = [*(floats or unmerged or ()), *(quantized or ())]
    files = [*graphs, *(data for graph in graphs for data in find_data_files(graph))]
    files += _find_pytorch_files(directory)
    if not files:
        raise build_missing_weights_error(snapshot)

    tokenizer_file, tokenizer_origin = find_tokenizer(snapshot, variant)
    provenance = replace(snapshot.build_provenance(files), tokenizer=tokenizer_origin)
    if weights is not None:
        pytorch = open_checkpoint(variant.source, weights, CHECKPOINT_PATTERNS, DOWNLOAD_HINT)
        if not find_weight_files(pytorch.directory):
            raise build_missing_weights_error(pytorch)
        weights_origin = pytorch.build_provenance(_find_pytorch_files(pytorch.directory))
        provenance = replace(provenance, weights=weights_origin)
    is_fallback = tokenizer_file.parent != directory
    tokenizer = read_tokenizer(tokenizer_file, variant.vocab_size if is_fallback else None)
    return AttentionSource(
        variant, snapshot, floats, quantized, pytorch, tokenizer, is_fallback, provenance, unmerged
    )


def _open_adapter_source(variant: Variant, adapter: Adapter) -> AttentionSource:
    base = open_source(*adapter.find_base(variant))
    tokenizer, provenance = adapter.resolve_tokenizer(base.tokenizer, base.provenance)
    return AttentionSource(
        variant,
        adapter.snapshot,
        float_graphs=None,
        quantized_graphs=None,
        weights=None,
        tokenizer=tokenizer,
        has_fallback_tokenizer=base.has_fallback_tokenizer and tokenizer is base.tokenizer,
        provenance=provenance,
        adapter=adapter,
        base=base,
    )


def _fetch_unmerged_graphs(snapshot: Snapshot, variant: Variant) -> GraphFiles | None:
    """Fetched only if no other float weights exist: they are as large as the merged graphs."""
    if snapshot.source:
        pinned = replace(snapshot.source, revision=snapshot.commit)
        fetch_snapshot(pinned, _build_patterns(_FLOAT_LAYOUTS, variant, _UNMERGED), DOWNLOAD_HINT)
    return _find_graphs(snapshot.directory, _FLOAT_LAYOUTS, variant, _UNMERGED)


def load_model(source: AttentionSource) -> Any:
    """Return transformers' Moonshine, from PyTorch weights or else from the float graphs."""
    from transformers import MoonshineConfig, MoonshineForConditionalGeneration

    if source.adapter and source.base:
        return source.adapter.merge_into(load_model(source.base))
    if source.weights:
        label = source.weights.label
        config = read_config(source.weights.directory, label, MoonshineConfig)
        weights = read_weights(find_weight_files(source.weights.directory))
    elif source.graphs_with_weights:
        label = f"the float graphs of {source.label}"
        recovered = recover_weights(*source.graphs_with_weights)
        config = MoonshineConfig(**recovered.config)
        weights = recovered.weights
    else:
        raise MoonshineError(
            f"{source.label} has only quantized graphs. Pass its PyTorch weights with --weights."
        )
    if source.has_fallback_tokenizer and config.vocab_size != ENGLISH_VOCAB_SIZE:
        raise MoonshineError(
            f"{label} has vocab_size {config.vocab_size}, unlike the English tokenizer. "
            "Put the model's own tokenizer.json in the checkpoint's directory."
        )
    require_decoder_settings(config, label)
    require_settings(
        config,
        label,
        encoder_hidden_act="gelu",
        encoder_num_key_value_heads=config.encoder_num_attention_heads,
        encoder_num_attention_heads=config.decoder_num_attention_heads,
    )
    return build_model(MoonshineForConditionalGeneration, config, weights, label)


def _format_paths(layout: str, variant: Variant, graphs: tuple[str, str]) -> list[str]:
    return [layout.format(graph=graph, size=variant.size) for graph in graphs]


def _build_patterns(
    layouts: tuple[str, ...], variant: Variant, graphs: tuple[str, str] = _MERGED
) -> list[str]:
    paths = (path for layout in layouts for path in _format_paths(layout, variant, graphs))
    return [path + suffix for path in paths for suffix in ("", *DATA_SUFFIXES)]


def _find_graphs(
    directory: Path, layouts: tuple[str, ...], variant: Variant, graphs: tuple[str, str] = _MERGED
) -> GraphFiles | None:
    for layout in layouts:
        encoder, decoder = (directory / path for path in _format_paths(layout, variant, graphs))
        if encoder.is_file() and decoder.is_file():
            return encoder, decoder
    return None


def _find_pytorch_files(directory: Path) -> list[Path]:
    files = find_weight_files(directory)
    return [*files, *directory.glob("config.json")] if files else []
