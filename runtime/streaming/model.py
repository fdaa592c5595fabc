"""The Recognizer for streaming exports."""

import contextlib
import copy
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from ..audio.samples import SAMPLE_RATE
from ..decoding import (
    AlignmentHeads,
    Decoded,
    Predict,
    Prediction,
    Recognizer,
    StoppingCriterion,
    decode_greedily,
)
from ..engine import Engine
from ..errors import MoonshineError, UsageError
from ..files import CONFIG_FILE, TOKENIZER_FILE, AnyPath, read_json
from ..text.tokens import BOS_ID, EOS_ID, Tokens, parse_token_rate
from .contract import FRAME_SECONDS, MAX_STEPS, MAX_TOKENS, STEP_FRAMES, STEP_SAMPLES, Contract
from .formats import ENGINE_FORMATS, Format
from .stream import Stream, split_into_steps


class StreamProtocol(Protocol):
    """The state of one segment. `Stream` documents the methods."""

    steps: int
    max_block_size: int

    @property
    def memory_length(self) -> int: ...

    def step(self, samples: np.ndarray) -> None: ...

    def flush(self) -> None: ...

    def score(
        self, tokens: Sequence[int], position: int
    ) -> tuple[np.ndarray, np.ndarray | None]: ...


class StreamingRecognizer(Recognizer):
    """`files` are the required model files. `hint` ends the error message if one is missing."""

    max_seconds = MAX_STEPS * STEP_SAMPLES / SAMPLE_RATE
    frame_seconds = FRAME_SECONDS
    has_attention = True

    def __init__(
        self,
        directory: Path,
        config: dict[str, Any],
        files: Sequence[str],
        hint: str,
        threads: int,
        is_reentrant: bool = True,
    ) -> None:
        self.folder = directory
        self.config = config
        self.threads = threads
        self._files = list(dict.fromkeys([*files, TOKENIZER_FILE]))
        if missing := [name for name in self._files if not (directory / name).is_file()]:
            raise MoonshineError(f"{directory} has no {missing[0]}. {hint}")
        self.tokens = Tokens(directory / TOKENIZER_FILE)
        self.language = str(config.get("language", ""))
        self.token_rate = parse_token_rate(config.get("tokens_per_second"), self.language)
        self.stand_in = bool(config.get("stand_in"))
        self.alignment_heads = AlignmentHeads.from_config(config, directory / CONFIG_FILE)
        self._engines: dict[tuple[str, int], Engine] = {}
        self._load_lock = threading.Lock()
        self._is_reentrant = is_reentrant
        # An ExecuTorch method has a single memory arena, and the thread pool is global.
        self._run_lock = contextlib.nullcontext() if is_reentrant else threading.Lock()

    def load(self) -> None:
        raise NotImplementedError

    def new_stream(self) -> StreamProtocol:
        raise NotImplementedError

    def _load_engine(self, graph: str) -> Engine:
        """Load `graph`, and validate its signature against the config."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self._files)

    def to_single_threaded(self) -> Self:
        if not self._is_reentrant:
            return self
        model_copy = copy.copy(self)
        model_copy.threads = 1
        return model_copy

    def get_engine(self, graph: str) -> Engine:
        with self._load_lock:
            if (graph, self.threads) not in self._engines:
                self._engines[graph, self.threads] = self._load_engine(graph)
            return self._engines[graph, self.threads]

    def decode(
        self,
        samples: np.ndarray,
        max_new_tokens: int,
        stopping_criterion: StoppingCriterion | None = None,
    ) -> Decoded:
        if not len(samples):
            return Decoded()
        with self._run_lock:
            stream = self._encode_segment(samples)
            return self.decode_stream(stream, max_new_tokens, stopping_criterion=stopping_criterion)

    def compute_forced_attention(
        self, samples: np.ndarray, texts: list[list[int]]
    ) -> list[list[np.ndarray]]:
        with self._run_lock:
            stream = self._encode_segment(samples)
            return [_teacher_force_stream(stream, tokens) for tokens in texts]

    def _encode_segment(self, samples: np.ndarray) -> StreamProtocol:
        return encode_segment(self.new_stream(), samples)

    def decode_stream(
        self,
        stream: StreamProtocol,
        max_new_tokens: int,
        draft: Sequence[int] = (),
        stopping_criterion: StoppingCriterion | None = None,
        with_probabilities: bool = True,
    ) -> Decoded:
        """Decode the audio that `stream` has encoded so far."""
        predict = make_predictor(stream, len(self.tokens), with_probabilities)
        max_new_tokens = min(max_new_tokens, MAX_TOKENS - 1)
        return decode_greedily(
            predict, max_new_tokens, stopping_criterion, stream.max_block_size, draft
        )


def encode_segment(stream: StreamProtocol, samples: np.ndarray) -> StreamProtocol:
    """Encode all of `samples` into the empty `stream`, and return it."""
    for chunk in split_into_steps(samples):
        stream.step(chunk)
    stream.flush()
    return stream


def make_predictor(
    stream: StreamProtocol, vocab_size: int | None = None, with_probabilities: bool = True
) -> Predict:
    """Return a Predict function over `stream`. Ids >= `vocab_size`, if set, are excluded."""

    def predict(tokens: list[int], position: int) -> Prediction:
        logits, rows = stream.score(tokens, position)
        prediction = Prediction.from_logits(logits[:, :vocab_size], rows)
        return prediction if with_probabilities else prediction._replace(logits=None)

    return predict


def _teacher_force_stream(stream: StreamProtocol, tokens: list[int]) -> list[np.ndarray]:
    input_ids = [BOS_ID, *tokens][: min(len(tokens), MAX_TOKENS)]
    rows: list[np.ndarray] = []
    for position in range(0, len(input_ids), stream.max_block_size):
        block = input_ids[position : position + stream.max_block_size]
        _, attention = stream.score(block, position)
        rows.extend(() if attention is None else attention)
    return rows


class StreamingModel(StreamingRecognizer):
    """Runs either contract on `engine`, "onnxruntime" or "executorch". Graphs load lazily."""

    def __init__(self, folder: AnyPath, engine: str = "onnxruntime", threads: int = 0) -> None:
        if engine not in ENGINE_FORMATS:
            raise UsageError(f"Unknown engine {engine!r}. Choose {' or '.join(ENGINE_FORMATS)}.")
        folder = Path(folder)
        config = read_json(folder / CONFIG_FILE)
        self.format = ENGINE_FORMATS[engine]
        self.contract = Contract.from_config(config, folder / CONFIG_FILE)
        self.has_attention = self.contract.is_fast
        hint = f"Choose another --engine, or export it again with --format {self.format.name}."
        files = self.format.list_files(self.contract)
        super().__init__(folder, config, files, hint, threads, self.format.is_reentrant)

    def load(self) -> None:
        """Load the encoder and one decoder bucket, whose signatures cover every dimension."""
        for graph in list(self.format.get_signatures(self.contract))[:2]:
            self.get_engine(graph)

    def new_stream(self) -> Stream:
        return Stream(self.contract, self.format.get_buckets(self.contract), self.get_engine)

    def _load_engine(self, graph: str) -> Engine:
        engine = self.format.load(self.folder, self.contract, graph, self.threads)
        if (engine.inputs, engine.outputs) != self.format.get_signatures(self.contract)[graph]:
            raise MoonshineError(
                f"In {self.folder}, {CONFIG_FILE} does not match the signature of "
                f"{self.format.get_path(graph)}. Restore it, or export again."
            )
        return engine


def build_streaming_config(contract: Contract, int8: bool, stand_in: bool) -> dict[str, Any]:
    """Return the format-independent config.json entries: dimensions and calling convention."""
    return {
        "stand_in": stand_in,
        "int8": int8,
        **contract.to_config(),
        "sample_rate": SAMPLE_RATE,
        "step_samples": STEP_SAMPLES,
        "step_frames": STEP_FRAMES,
        "frames_per_second": round(1 / FRAME_SECONDS),
        "max_steps": MAX_STEPS,
        "special_ids": {"start": BOS_ID, "end": EOS_ID},
    }


def open_runnable_model(directory: Path, formats: Sequence[Format]) -> StreamingModel | None:
    """Open the export in the first of `formats` that runs on any platform, or return None."""
    engines = [engine for engine, fmt in ENGINE_FORMATS.items() if fmt in formats]
    return StreamingModel(directory, engines[0]) if engines else None
