"""The files, signatures and constants that Moonshine's SDK expects of a streaming model."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from ..engine import Signature, TensorSpec
from ..errors import MoonshineError
from ..files import TOKENIZER_FILE, read_limited
from .contract import CONVOLUTION_HISTORY, SAMPLES_PER_ROW

FRONTEND, ENCODER, ADAPTER, CROSS_KV, DECODER = SDK_GRAPHS = (
    "frontend",
    "encoder",
    "adapter",
    "cross_kv",
    "decoder_kv",
)
SDK_CONFIG_FILE = "streaming_config.json"
SDK_GRAPH_FILES = {graph: f"{graph}.ort" for graph in SDK_GRAPHS}
SDK_FILES = (*SDK_GRAPH_FILES.values(), SDK_CONFIG_FILE, TOKENIZER_FILE)
# The SDK hard-codes these.
CHUNK_SAMPLES = 1280
CONTEXT_PER_LAYER = 16


def get_sdk_streaming_size(variant: str) -> str:
    """Return the SDK's size name for `variant`: "tiny_streaming" for "tiny-en"."""
    return f"{variant.partition('-')[0]}_streaming"


@dataclass(frozen=True)
class SdkConfig:
    """streaming_config.json. `encoder_dim` is the last dimension of `features` and `encoded`."""

    encoder_dim: int
    decoder_dim: int
    depth: int
    nheads: int
    head_dim: int
    vocab_size: int
    bos_id: int
    eos_id: int
    frame_len: int
    total_lookahead: int
    d_model_frontend: int
    c1: int
    c2: int

    @classmethod
    def read(cls, path: Path) -> "SdkConfig":
        """Parse `path` as the SDK does: not as JSON, but as the digits after the first `"key":`."""
        text = read_limited(path, 1 << 20).decode(errors="replace")
        matches = (re.search(rf'"{field.name}":[ \t]*(\d{{0,7}})', text) for field in fields(cls))
        config = cls(*(int(match[1] or 0) if match else 0 for match in matches))
        for key, value in asdict(config).items():
            if not value and key != "total_lookahead":
                raise MoonshineError(
                    f"Moonshine's SDK would read {key} in {path} as 0. Put a colon right after "
                    "the key and an integer on the same line, or export again."
                )
        return config

    def get_state_specs(self) -> list[TensorSpec]:
        """Return the frontend's state inputs: zeros initially, then the previous `NAME_out`."""
        return [
            TensorSpec("sample_buffer", "float32", (1, SAMPLES_PER_ROW - 1)),
            TensorSpec("sample_len", "int64", (1,)),
            TensorSpec("conv1_buffer", "float32", (1, self.d_model_frontend, CONVOLUTION_HISTORY)),
            TensorSpec("conv2_buffer", "float32", (1, self.c1, CONVOLUTION_HISTORY)),
            TensorSpec("frame_count", "int64", (1,)),
        ]

    def get_signatures(self) -> dict[str, Signature]:
        """Return the tensors that the SDK binds, by graph name. Dynamic dimensions are strings."""

        def make_spec(name: str, size: int, length: str = "frames") -> TensorSpec:
            return TensorSpec(name, "float32", (1, length, size))

        def make_kv(pattern: str, length: str) -> list[TensorSpec]:
            shape = (self.depth, 1, self.nheads, length, self.head_dim)
            return [TensorSpec(pattern.format(part), "float32", shape) for part in "kv"]

        features, encoded = (make_spec(name, self.encoder_dim) for name in ("features", "encoded"))
        memory = make_spec("memory", self.decoder_dim)
        states = self.get_state_specs()
        next_states = [TensorSpec(f"{spec.name}_out", spec.dtype, spec.shape) for spec in states]
        audio = TensorSpec("audio_chunk", "float32", (1, "samples"))
        token = TensorSpec("token", "int64", (1, "tokens"))
        return {
            FRONTEND: ([audio, *states], [features, *next_states]),
            ENCODER: ([features], [encoded]),
            ADAPTER: ([encoded, TensorSpec("pos_offset", "int64", (1,))], [memory]),
            CROSS_KV: ([memory], make_kv("{}_cross", "frames")),
            DECODER: (
                [token, *make_kv("{}_self", "past"), *make_kv("out_{}_cross", "frames")],
                [make_spec("logits", self.vocab_size, "tokens"), *make_kv("out_{}_self", "total")],
            ),
        }

    def get_dimensions(self) -> dict[str, int]:
        """Return the config.json entries that streaming_config.json determines."""
        return {
            "num_layers": self.depth,
            "num_heads": self.nheads,
            "head_size": self.head_dim,
            "vocab_size": self.vocab_size,
            "lookahead": self.total_lookahead,
        }

    def find_signature_mismatch(self, graph: str, signature: Signature) -> str:
        """Return the first mismatch, or "". The SDK binds by name and ignores extra outputs."""
        inputs, outputs = self.get_signatures()[graph]
        actual_specs = {spec.name: spec for spec in (*signature[0], *signature[1])}
        file = SDK_GRAPH_FILES[graph]
        if extra_inputs := {spec.name for spec in signature[0]} - {spec.name for spec in inputs}:
            return f"{file} has an input {min(extra_inputs)} that the SDK does not feed"
        for spec in (*inputs, *outputs):
            if (actual := actual_specs.get(spec.name)) is None:
                return f"{file} has no {spec.name}"
            pairs = zip(actual.shape, spec.shape, strict=False)
            differs = any(a != b for a, b in pairs if isinstance(a, int))
            if differs or (actual.dtype, len(actual.shape)) != (spec.dtype, len(spec.shape)):
                return f"{SDK_CONFIG_FILE} and {file} differ in the type or shape of {spec.name}"
        return ""


def is_sdk_graph(inputs: Iterable[str]) -> bool:
    """Whether `inputs` are the input names of one of the SDK's five graphs."""
    signatures = SdkConfig(*[1] * len(fields(SdkConfig))).get_signatures().values()
    return set(inputs) in [{spec.name for spec in specs} for specs, _ in signatures]
