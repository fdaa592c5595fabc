"""The graph signatures of a streaming export, shared by the exporter, validation and runtime."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

from ..engine import Signature, TensorSpec
from ..errors import MoonshineError
from ..text.tokens import STREAMING_TOKEN_RATE

STEP_SAMPLES = 8000
STEP_FRAMES = 25
# The frontend reshapes the audio into rows of this many samples, four per frame.
SAMPLES_PER_ROW = 80
FRAME_SECONDS = 0.02
MAX_STEPS = 31
MEMORY_FRAMES = 800
MAX_TOKENS = 128
CONVOLUTION_HISTORY = 4
ContractName = Literal["anira", "fast"]
CONTRACTS: tuple[ContractName, ...] = get_args(ContractName)
ENCODER, DECODER = "encoder", "decoder"


# anira hard-codes these (encoder_width, num_layers, num_heads, head_size, vocab_size).
_ANIRA_MODELS = {
    (320, 6, 8, 40, 32768): "tiny-en",
    (620, 10, 8, 64, 32768): "small-en",
    (320, 6, 8, 40, 12288): "tiny-de",
    (620, 10, 8, 64, 12288): "small-de",
}


def get_component(graph: str) -> str:
    """Return ENCODER or, for the name of any decoder bucket, DECODER."""
    return ENCODER if graph == ENCODER else DECODER


def compute_max_decode_steps(
    seconds: float, tokens_per_second: float = STREAMING_TOKEN_RATE
) -> int:
    """Return the maximum number of decode steps for an update over `seconds` of audio."""
    return min(math.ceil(seconds * tokens_per_second), MAX_TOKENS - 1)


@dataclass(frozen=True)
class DecoderBucket:
    """Static decoder sizes: tokens per call, and cross- and self-attention KV cache capacity."""

    block: int
    frames: int
    capacity: int

    @property
    def name(self) -> str:
        return f"{DECODER}_b{self.block}_m{self.frames}"


# Weight reads dominate a call's latency, so block sizes of 4 to 32 perform about equally.
FAST_BUCKETS = tuple(
    DecoderBucket(block, frames, capacity)
    for frames, capacity in ((200, 32), (400, 64), (MEMORY_FRAMES, MAX_TOKENS))
    for block in (1, 16)
)
# Core ML shares weights between functions only from iOS 18, so it gets only the largest bucket.
UNIVERSAL_BUCKET = FAST_BUCKETS[-1]


@dataclass(frozen=True)
class Contract:
    """`context` and `lookahead` are in frames, summed over the encoder's layers."""

    contract: str
    encoder_width: int
    encoder_layers: int
    encoder_attention_width: int
    window_behind: int
    window_ahead: int
    context: int
    lookahead: int
    num_layers: int
    num_heads: int
    head_size: int
    vocab_size: int

    @classmethod
    def from_config(cls, config: dict[str, Any], config_path: Path) -> "Contract":
        values = [config.get(field.name) for field in fields(cls)]
        has_valid_sizes = all(type(size) is int and 0 <= size < 1 << 20 for size in values[1:])
        if values[0] not in CONTRACTS or not has_valid_sizes:
            raise MoonshineError(f"{config_path} is corrupt. Export or download it again.")
        return cls(*values)  # type: ignore[arg-type]

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def is_fast(self) -> bool:
        return self.contract == "fast"

    @property
    def anira_model(self) -> str | None:
        """The name of the published model with these dimensions, if anira can run this contract."""
        key = (self.encoder_width, self.num_layers, self.num_heads, self.head_size, self.vocab_size)
        is_compatible = (self.context, self.lookahead) == (16 * self.num_layers, 16)
        return _ANIRA_MODELS.get(key) if is_compatible and not self.is_fast else None

    def get_buckets(self, largest_only: bool = False) -> dict[str, DecoderBucket]:
        """Return the buckets by name. `largest_only` is for formats without shared weights."""
        if not self.is_fast:
            return {DECODER: DecoderBucket(1, MEMORY_FRAMES, MAX_TOKENS)}
        if largest_only:
            return {DECODER: UNIVERSAL_BUCKET}
        return {bucket.name: bucket for bucket in FAST_BUCKETS}

    def get_signatures(self, largest_only: bool = False) -> dict[str, Signature]:
        """Return the signatures by graph name."""
        buckets = self.get_buckets(largest_only)
        decoders = {name: self.get_decoder_signature(bucket) for name, bucket in buckets.items()}
        return {ENCODER: self.get_encoder_signature()} | decoders

    def get_state_specs(self) -> list[TensorSpec]:
        """Return the encoder's state inputs: zeros initially, then the previous `NAME_out`."""
        width = self.encoder_width
        layers = self.encoder_layers
        buffers = [
            _make_float_spec("conv1_buffer", 1, width, CONVOLUTION_HISTORY),
            _make_float_spec("conv2_buffer", 1, 2 * width, CONVOLUTION_HISTORY),
        ]
        if not self.is_fast:
            return [*buffers, _make_float_spec("features", 1, self.context + self.lookahead, width)]
        history = self.window_behind + self.window_ahead
        return [
            *buffers,
            _make_float_spec("projections", layers, history, 3 * self.encoder_attention_width),
            _make_float_spec("pending", layers, max(self.window_ahead, 1), width),
        ]

    def get_encoder_signature(self) -> Signature:
        states = self.get_state_specs()
        scalars = [_make_int_spec("position"), _make_int_spec("length")]
        inputs = [_make_float_spec("audio", 1, STEP_SAMPLES), *states, *scalars]
        next_states = [_make_float_spec(f"{state.name}_out", *state.shape) for state in states]
        return inputs, [*self._make_kv("cross", STEP_FRAMES), *next_states]

    def get_decoder_signature(self, bucket: DecoderBucket) -> Signature:
        token = TensorSpec("token", "int32", (1, bucket.block))
        position, memory_length = _make_int_spec("position"), _make_int_spec("memory_length")
        logits = _make_float_spec("logits", bucket.block, self.vocab_size)
        outputs = [logits, *self._make_kv("new", bucket.block)]
        if not self.is_fast:
            caches = self._make_kv("self", bucket.capacity) + self._make_kv("cross", bucket.frames)
            return [token, position, *caches, memory_length], outputs
        heads = self.num_heads
        size = self.head_size
        caches = [
            spec
            for layer in range(self.num_layers)
            for cache_name, length in (("self", bucket.capacity), ("cross", bucket.frames))
            for spec in (
                _make_float_spec(f"k_{cache_name}_{layer}", heads, size, length),
                _make_float_spec(f"v_{cache_name}_{layer}", heads, length, size),
            )
        ]
        shape = (self.num_layers, heads, bucket.block, bucket.frames)
        outputs.append(_make_float_spec("cross_attentions", *shape))
        return [token, position, memory_length, *caches], outputs

    def _make_kv(self, cache_name: str, length: int) -> list[TensorSpec]:
        shape = (self.num_layers, 1, self.num_heads, length, self.head_size)
        return [_make_float_spec(f"{part}_{cache_name}", *shape) for part in "kv"]


def _make_float_spec(name: str, *shape: int) -> TensorSpec:
    return TensorSpec(name, "float32", shape)


def _make_int_spec(name: str) -> TensorSpec:
    return TensorSpec(name, "int32", (1,))
