"""Load a streaming checkpoint into transformers, with the semantics of Moonshine's runtime."""

from dataclasses import dataclass, replace
from typing import Any

from ..runtime.errors import MoonshineError
from ..runtime.files import AnyPath
from ..runtime.streaming.contract import MEMORY_FRAMES, SAMPLES_PER_ROW, STEP_FRAMES, Contract
from ..runtime.streaming.sdk_contract import CONTEXT_PER_LAYER, SdkConfig
from ..runtime.text.tokens import BOS_ID, EOS_ID
from .adapter import Adapter
from .checkpoint import build_missing_weights_error, open_checkpoint
from .download import Snapshot
from .provenance import Provenance, StandIn
from .stand_in import SEED, build_stand_in_config, build_stand_in_weights
from .tokenizer import SourceTokenizer, find_tokenizer, read_tokenizer
from .variants import ENGLISH_TOKENIZER, Variant
from .weights import (
    CHECKPOINT_PATTERNS,
    build_model,
    find_weight_files,
    read_config,
    read_weights,
    require_decoder_settings,
    require_settings,
)

DOWNLOAD_HINT = (
    "If you have the files, pass CHECKPOINT=DIR to make (--checkpoint). "
    "To try the export on random weights, pass STAND_IN=1 (--stand-in)."
)


@dataclass(frozen=True)
class StreamingSource:
    """`windows` has each encoder layer's (left, right) context, excluding the current frame."""

    variant: Variant
    label: str
    model: Any
    windows: list[tuple[int, int]]
    tokenizer: SourceTokenizer
    provenance: Provenance
    snapshots: tuple[Snapshot, ...] = ()

    @property
    def pieces(self) -> list[bytes]:
        return self.tokenizer.pieces

    def build_sdk_config(self) -> SdkConfig:
        """Raise MoonshineError if Moonshine's SDK cannot run this model."""
        config = self.model.config
        hidden_size = config.encoder_config.hidden_size
        num_layers = config.num_hidden_layers
        left_context, right_context = map(sum, zip(*self.windows, strict=True))
        if len(self.windows) != num_layers or left_context > CONTEXT_PER_LAYER * num_layers:
            raise MoonshineError(
                "Moonshine's SDK needs as many encoder layers as decoder layers, each with at most "
                f"{CONTEXT_PER_LAYER} frames of left context. {self.label} has {len(self.windows)} "
                f"(total left context {left_context}) and {num_layers}. Omit --for."
            )
        return SdkConfig(
            # One extra column carries each frame's position in the segment.
            encoder_dim=hidden_size + 1,
            decoder_dim=config.hidden_size,
            depth=num_layers,
            nheads=config.num_attention_heads,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            bos_id=BOS_ID,
            eos_id=EOS_ID,
            frame_len=SAMPLES_PER_ROW,
            total_lookahead=right_context,
            d_model_frontend=hidden_size,
            c1=2 * hidden_size,
            c2=hidden_size,
        )

    def build_contract(self, name: str) -> Contract:
        config = self.model.config
        encoder = self.model.config.encoder_config
        left_contexts, right_contexts = zip(*self.windows, strict=True)
        return Contract(
            contract=name,
            encoder_width=encoder.hidden_size,
            encoder_layers=encoder.num_hidden_layers,
            encoder_attention_width=encoder.num_attention_heads * encoder.head_dim,
            window_behind=max(left_contexts),
            window_ahead=max(right_contexts),
            context=sum(left_contexts),
            lookahead=sum(right_contexts),
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            head_size=config.head_dim,
            vocab_size=config.vocab_size,
        )


def open_streaming_source(
    variant: Variant, checkpoint: AnyPath | None = None, stand_in: bool = False
) -> StreamingSource:
    if stand_in:
        return _build_stand_in_source(variant)
    snapshot = open_checkpoint(variant.source, checkpoint, CHECKPOINT_PATTERNS, DOWNLOAD_HINT)
    if adapter := Adapter.find(snapshot):
        return _open_adapter_source(variant, adapter)
    if not (files := find_weight_files(snapshot.directory)):
        raise build_missing_weights_error(snapshot)
    from transformers import MoonshineStreamingConfig

    config = read_config(snapshot.directory, snapshot.label, MoonshineStreamingConfig)
    provenance = snapshot.build_provenance([*files, snapshot.directory / "config.json"])
    tokenizer_file, tokenizer_origin = find_tokenizer(snapshot, variant)
    provenance = replace(provenance, tokenizer=tokenizer_origin)
    tokenizer = read_tokenizer(tokenizer_file)
    is_fallback = tokenizer_file.parent != snapshot.directory
    _check_vocab(tokenizer, config, snapshot.label, is_fallback)
    weights = read_weights(files)
    source = build_source(variant, snapshot.label, config, weights, tokenizer, provenance)
    return replace(source, snapshots=(snapshot,))


def _open_adapter_source(variant: Variant, adapter: Adapter) -> StreamingSource:
    base = open_streaming_source(*adapter.find_base(variant))
    model = adapter.merge_into(base.model)
    tokenizer, provenance = adapter.resolve_tokenizer(base.tokenizer, base.provenance)
    label = adapter.snapshot.label
    _check_vocab(tokenizer, model.config, label, is_fallback=False)
    snapshots = (adapter.snapshot, *base.snapshots)
    return StreamingSource(variant, label, model, base.windows, tokenizer, provenance, snapshots)


def _check_vocab(tokenizer: SourceTokenizer, config: Any, label: str, is_fallback: bool) -> None:
    piece_count = len(tokenizer.pieces)
    if piece_count > config.vocab_size or (is_fallback and piece_count != config.vocab_size):
        raise MoonshineError(
            f"{label} has vocab_size {config.vocab_size}, but the tokenizer has {piece_count} ids. "
            "Put the model's own tokenizer.json in the checkpoint's directory."
        )


def to_runtime_windows(sliding_windows: list[Any]) -> list[tuple[int, int]]:
    """Return the (left, right) contexts without the current frame.

    Later configs count it on both sides. Moonshine detects earlier ones by a right context of 0.
    """
    current_frame = 0 if any(right == 0 for _, right in sliding_windows) else 1
    return [(left - current_frame, right - current_frame) for left, right in sliding_windows]


def _build_stand_in_source(variant: Variant) -> StreamingSource:
    config = build_stand_in_config(variant)
    english = Variant(variant.job, variant.name, variant.source, tokenizer=ENGLISH_TOKENIZER)
    tokenizer_file, tokenizer_origin = find_tokenizer(None, english)
    provenance = Provenance(tokenizer=tokenizer_origin, stand_in=StandIn(variant.name, SEED))
    tokenizer = read_tokenizer(tokenizer_file)
    tokenizer = replace(tokenizer, pieces=tokenizer.pieces[: config.vocab_size])
    weights = build_stand_in_weights(config)
    return build_source(variant, "the stand-in", config, weights, tokenizer, provenance)


def build_source(
    variant: Variant,
    label: str,
    config: Any,
    weights: Any,
    tokenizer: SourceTokenizer,
    provenance: Provenance,
) -> StreamingSource:
    from transformers import MoonshineStreamingForConditionalGeneration

    encoder = config.encoder_config
    if getattr(config, "num_key_value_heads", None) is None:
        config.num_key_value_heads = config.num_attention_heads
    require_decoder_settings(config, label)
    require_settings(config, label, attention_bias=False)
    require_settings(
        encoder,
        label,
        hidden_act="gelu",
        attention_bias=False,
        sample_rate=16000,
        frame_ms=5,
        num_key_value_heads=encoder.num_attention_heads,
    )
    windows = to_runtime_windows(encoder.sliding_windows)[: encoder.num_hidden_layers]
    lookahead = sum(right for _, right in windows)
    if (
        len(windows) < encoder.num_hidden_layers
        or lookahead >= STEP_FRAMES
        or config.max_position_embeddings < MEMORY_FRAMES
    ):
        raise MoonshineError(
            f"{label} needs a sliding window for each encoder layer, under {STEP_FRAMES} frames of "
            f"total lookahead, and {MEMORY_FRAMES} positions. Use Moonshine's settings."
        )
    # transformers counts the current frame on both sides.
    encoder.sliding_windows = [[left + 1, right + 1] for left, right in windows]
    model = build_model(MoonshineStreamingForConditionalGeneration, config, weights, label)
    return StreamingSource(variant, label, model, windows, tokenizer, provenance)
