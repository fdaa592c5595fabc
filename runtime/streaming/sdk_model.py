"""Running the five graphs of Moonshine's SDK in the SDK's call order."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..attention.layout import LAYER_ATTENTION_PREFIX, get_attention_names
from ..decoding import require_config_matches
from ..engine import Engine
from ..errors import MoonshineError
from ..files import CONFIG_FILE, read_json
from ..onnx_engine import OnnxEngine
from .contract import MAX_TOKENS, STEP_SAMPLES
from .model import StreamingRecognizer
from .sdk_contract import (
    ADAPTER,
    CHUNK_SAMPLES,
    CONTEXT_PER_LAYER,
    CROSS_KV,
    DECODER,
    ENCODER,
    FRONTEND,
    SDK_CONFIG_FILE,
    SDK_FILES,
    SDK_GRAPH_FILES,
    SdkConfig,
)


class SdkStream:
    """The state of one segment. `get_engine` returns the engine for a graph name."""

    max_block_size = MAX_TOKENS

    def __init__(self, config: SdkConfig, get_engine: Callable[[str], Engine]) -> None:
        self.config = config
        self.get_engine = get_engine
        self.states = {
            spec.name: np.zeros(spec.shape, spec.dtype) for spec in config.get_state_specs()
        }
        self.features = np.zeros((1, 0, config.encoder_dim), np.float32)
        self.memory = np.zeros((1, 0, config.decoder_dim), np.float32)
        self.cross: dict[str, np.ndarray] = {}
        self.steps = 0
        self._buffer = np.zeros(0, np.float32)
        empty = np.zeros((config.depth, 1, config.nheads, 0, config.head_dim), np.float32)
        self._self_kv = [empty, empty]

    @property
    def memory_length(self) -> int:
        return self.cross["out_k_cross"].shape[3] if self.cross else 0

    def step(self, samples: np.ndarray) -> None:
        """Encode the next 0.5 s in one call. Shorter `samples` are zero-padded to a full step."""
        self.run_frontend(np.pad(samples, (0, STEP_SAMPLES - len(samples))), STEP_SAMPLES)
        self.encode()
        self.steps += 1

    def flush(self) -> None:
        self.encode(is_final=True)

    def run_frontend(self, samples: np.ndarray, chunk_size: int = CHUNK_SAMPLES) -> None:
        """Run the frontend on whole chunks. As in the SDK, a partial chunk stays buffered."""
        self._buffer = np.concatenate([self._buffer, samples])
        features = [self.features]
        while len(self._buffer) >= chunk_size:
            feed = {"audio_chunk": self._buffer[None, :chunk_size], **self.states}
            result = self.get_engine(FRONTEND).run(feed)
            self.states = {name: result[f"{name}_out"] for name in self.states}
            features.append(result["features"])
            self._buffer = self._buffer[chunk_size:]
        self.features = np.concatenate(features, axis=1)

    def run_frontend_on_tail(self) -> None:
        """Process the partial chunk, unlike the SDK, to compare with a full-input reference."""
        if len(self._buffer):
            self.run_frontend(self._buffer[:0], len(self._buffer))

    def encode(self, is_final: bool = False) -> None:
        """Append frames with full right context, or all frames if `is_final`, to the memory."""
        offset = self.memory_length
        end = self.features.shape[1] - (0 if is_final else self.config.total_lookahead)
        if end <= offset:
            return
        start = max(offset - CONTEXT_PER_LAYER * self.config.depth, 0)
        encoded = self.get_engine(ENCODER).run({"features": self.features[:, start:]})["encoded"]
        encoded = encoded[:, offset - start : end - start]
        feed = {"encoded": encoded, "pos_offset": np.array([offset])}
        memory = self.get_engine(ADAPTER).run(feed)["memory"]
        self.memory = np.concatenate([self.memory, memory], axis=1)
        cross = self.get_engine(CROSS_KV).run({"memory": self.memory})
        self.append_cross_kv(cross["k_cross"][:, 0], cross["v_cross"][:, 0])

    def append_cross_kv(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Replace the cross-attention KV cache. Both arrays are [layers, heads, frames, size]."""
        self.cross = {"out_k_cross": keys[:, None], "out_v_cross": values[:, None]}

    def run_decoder(self, tokens: Sequence[int], position: int) -> dict[str, np.ndarray]:
        """Run the decoder on `tokens` at `position`, and update the self-attention KV cache."""
        keys, values = (cache[:, :, :, :position] for cache in self._self_kv)
        feed = {"token": np.array([tokens], np.int64), "k_self": keys, "v_self": values}
        result = self.get_engine(DECODER).run(feed | self.cross)
        self._self_kv = [result["out_k_self"], result["out_v_self"]]
        return result

    def score(self, tokens: Sequence[int], position: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each token's logits and, if the decoder outputs it, [heads, frames] attention."""
        result = self.run_decoder(tokens, position)
        names = get_attention_names(self.config.depth, LAYER_ATTENTION_PREFIX)
        if names[0] not in result:
            return result["logits"][0], None
        return result["logits"][0], np.concatenate([result[n][0] for n in names]).swapaxes(0, 1)


class SdkModel(StreamingRecognizer):
    def __init__(self, directory: Path, threads: int = 0) -> None:
        config = read_json(directory / CONFIG_FILE)
        super().__init__(directory, config, SDK_FILES, "Export or download it again.", threads)
        self.sdk_config = SdkConfig.read(directory / SDK_CONFIG_FILE)
        require_config_matches(config, self.sdk_config.get_dimensions(), directory)

    def load(self) -> None:
        for graph in SDK_GRAPH_FILES:
            self.get_engine(graph)

    def new_stream(self) -> SdkStream:
        return SdkStream(self.sdk_config, self.get_engine)

    def _load_engine(self, graph: str) -> Engine:
        engine = OnnxEngine(self.folder / SDK_GRAPH_FILES[graph], self.threads, dynamic_shapes=True)
        signature = (engine.inputs, engine.outputs)
        if mismatch := self.sdk_config.find_signature_mismatch(graph, signature):
            raise MoonshineError(f"In {self.folder}, {mismatch}. Restore it, or export again.")
        return engine

    def _encode_segment(self, samples: np.ndarray) -> SdkStream:
        """Encode all of `samples` in one call, since the encoder has no cache."""
        stream = self.new_stream()
        padded = np.pad(samples, (0, -len(samples) % STEP_SAMPLES))
        stream.run_frontend(padded, chunk_size=len(padded))
        stream.flush()
        return stream
