"""The Recognizer for attention bundles."""

import copy
import math
import threading
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..audio.samples import SAMPLE_RATE
from ..decoding import (
    AlignmentHeads,
    Decoded,
    DecodeRequest,
    Prediction,
    Recognizer,
    StoppingCriterion,
    decode_greedily,
    require_config_matches,
)
from ..engine import describe_signature
from ..errors import MoonshineError
from ..files import CONFIG_FILE, AnyPath, read_json
from ..text.tokens import BOS_ID, EOS_ID, Tokens, parse_token_rate
from .graph_pair import DecoderRun, GraphPair, decode_clips
from .layout import BUNDLE, MIN_SAMPLES, SAMPLES_PER_FRAME, Layout

# ONNX Runtime's arena keeps its peak size, and forcing a long segment in one call takes 200 MB.
_FORCING_BLOCK_SIZE = 32
# Above this batch size, padding costs as much as the shared weight reads save.
_BATCH_SIZE = 8


class MoonshineAttention(Recognizer):
    """The attention bundle in `model_dir`. `threads=0` is one per core."""

    max_seconds = math.inf
    frame_seconds = SAMPLES_PER_FRAME / SAMPLE_RATE
    has_attention = True
    stand_in = False
    layout = BUNDLE

    def __init__(self, model_dir: AnyPath, threads: int | None = 0) -> None:
        self.folder = Path(model_dir)
        self.threads = threads or 0
        required_files = self.layout.required_files
        if missing := [name for name in required_files if not (self.folder / name).is_file()]:
            raise MoonshineError(
                f"{self.folder} is not an attention bundle: it has no {missing[0]}. "
                "Pass a directory made by `moonshine-export attention`."
            )
        self.config = self._read_config()
        self.tokens = self._read_tokens(self.folder / self.layout.token_files[0])
        self.language = str(self.config.get("language", ""))
        defaults = self.config.get("defaults")
        configured_rate = defaults.get("tokens_per_second") if isinstance(defaults, dict) else None
        self.token_rate = parse_token_rate(configured_rate, self.language)
        self.alignment_heads = AlignmentHeads.from_config(self.config, self.folder / CONFIG_FILE)
        self.batch_size = _BATCH_SIZE if self.config.get("takes_frame_counts") else 1
        self._pairs: dict[int, GraphPair] = {}
        self._load_lock = threading.Lock()
        self._has_decoded = False

    def _read_config(self) -> dict[str, Any]:
        path = self.folder / CONFIG_FILE
        return read_json(path) if path.is_file() else {}

    def _read_tokens(self, path: Path) -> Tokens:
        return Tokens(path)

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.layout.required_files)

    def load(self) -> None:
        self.get_graphs()

    def to_single_threaded(self) -> "MoonshineAttention":
        if self.threads != 1 and not self._has_decoded:
            # The sessions served only for validation, and each copy uses over twice the file size.
            self._pairs.pop(self.threads, None)
        model_copy = copy.copy(self)
        model_copy.threads = 1
        return model_copy

    def get_graphs(self) -> GraphPair:
        """Load the graphs lazily, when it is known whether segments will run in parallel."""
        with self._load_lock:
            if self.threads not in self._pairs:
                decoder = self.folder / self.layout.decoders[0]
                pair = GraphPair(self.folder / self.layout.encoder, decoder, self.threads)
                runtime_config = pair.get_dimensions() | {"num_tokens": len(self.tokens)}
                require_config_matches(self.config, runtime_config, self.folder)
                min_outputs = pair.num_layers if self.alignment_heads.heads else 1
                if len(pair.attention_outputs) < min_outputs:
                    raise MoonshineError(
                        f"{decoder} does not return every layer's attention. "
                        "Add it with `moonshine-export splice`."
                    )
                self._pairs[self.threads] = pair
            return self._pairs[self.threads]

    def decode(
        self,
        samples: np.ndarray,
        max_new_tokens: int,
        stopping_criterion: StoppingCriterion | None = None,
    ) -> Decoded:
        self._has_decoded = True
        return decode_clip(
            self.get_graphs(), samples, len(self.tokens), max_new_tokens, stopping_criterion
        )

    def decode_batch(self, requests: Sequence[DecodeRequest]) -> list[Decoded]:
        pair = self.get_graphs()
        if not pair.takes_frame_counts:
            return super().decode_batch(requests)
        self._has_decoded = True
        # A single clip is batched too, or a near-tie could depend on the batch size.
        valid = [request for request in requests if len(request.samples) >= MIN_SAMPLES]
        decoded = iter(decode_clips(pair, valid, len(self.tokens), self.alignment_heads))
        return [next(decoded) if len(r.samples) >= MIN_SAMPLES else Decoded() for r in requests]

    def compute_forced_attention(
        self, samples: np.ndarray, texts: list[list[int]]
    ) -> list[list[np.ndarray]]:
        if len(samples) < MIN_SAMPLES:
            return [[] for _ in texts]
        pair = self.get_graphs()
        hidden = pair.encode(samples[None])
        return [_teacher_force(DecoderRun(pair, hidden, len(samples)), tokens) for tokens in texts]


def _teacher_force(run: DecoderRun, tokens: list[int]) -> list[np.ndarray]:
    count = len(tokens)
    input_ids = [BOS_ID, *tokens][:count]
    rows: list[np.ndarray] = []
    # The prefill has no KV cache and is slow with many tokens, so it gets only BOS.
    boundaries = [0, *range(1, count, _FORCING_BLOCK_SIZE), count] if count else []
    for start, end in pairwise(boundaries):
        _, attentions = run.step([input_ids[start:end]])
        rows.extend(np.concatenate(attentions, axis=1, dtype=np.float16)[0].swapaxes(0, 1))
    return rows


def describe_graphs(pair: GraphPair, token_count: int, layout: Layout = BUNDLE) -> dict[str, Any]:
    """Return the config.json entries that describe the graphs and their calling convention."""
    return {
        "sample_rate": SAMPLE_RATE,
        "min_samples": MIN_SAMPLES,
        "samples_per_frame": SAMPLES_PER_FRAME,
        "frames_per_second": round(SAMPLE_RATE / SAMPLES_PER_FRAME, 4),
        **pair.get_dimensions(),
        "num_tokens": token_count,
        "special_ids": {"unknown": 0, "start": BOS_ID, "end": EOS_ID},
        "graphs": {
            layout.encoder: describe_signature((pair.encoder.inputs, pair.encoder.outputs)),
            layout.decoders[0]: describe_signature((pair.decoder.inputs, pair.decoder.outputs)),
        },
    }


def decode_clip(
    pair: GraphPair,
    samples: np.ndarray,
    vocab_size: int,
    max_new_tokens: int,
    stopping_criterion: StoppingCriterion | None = None,
) -> Decoded:
    """Decode `samples` greedily. Ids >= `vocab_size` have logits but no text, and are excluded."""
    if len(samples) < MIN_SAMPLES:
        return Decoded()
    run = DecoderRun(pair, pair.encode(samples[None]), len(samples))

    def predict(tokens: list[int], _position: int) -> Prediction:
        logits, attentions = run.step([tokens])
        rows = np.concatenate(attentions, axis=1)[0].swapaxes(0, 1) if attentions else None
        return Prediction.from_logits(logits[0, :, :vocab_size], rows)

    return decode_greedily(predict, max_new_tokens, stopping_criterion)
