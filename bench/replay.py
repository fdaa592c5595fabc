"""Streaming systems that make their real model calls, teacher-forced to target transcripts.

Random weights give meaningless drafts, so after each step every system is forced to a trained
model's tokens, with its own decoding method and KV cache overhead.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.decoding import Prediction, Recognizer, decode_greedily
from ..runtime.errors import MoonshineError
from ..runtime.opening import find_export
from ..runtime.streaming.contract import MAX_STEPS, STEP_SAMPLES, compute_max_decode_steps
from ..runtime.streaming.model import StreamingModel, StreamingRecognizer
from ..runtime.streaming.stream import split_into_steps
from ..runtime.text.tokens import BOS_ID, EOS_ID
from ..validate.streaming.moonshine_graphs import UpstreamGraphs
from .timing import Report, Timing, time_call

log = logging.getLogger(__name__)


class Replayer(Protocol):
    def start(self) -> None: ...

    def encode(self, chunk: np.ndarray, is_last: bool) -> None: ...

    def decode(self, target: Sequence[int], max_new_tokens: int) -> int:
        """Decode to `target`, and return the number of decoder calls."""
        ...


class ContractReplayer:
    """The exported graphs. With anira's block size of 1 no draft is used, as in anira's wrapper."""

    def __init__(self, model: StreamingModel) -> None:
        self.model = model

    def start(self) -> None:
        self.stream = self.model.new_stream()
        self.draft = []

    def encode(self, chunk: np.ndarray, is_last: bool) -> None:
        self.stream.step(chunk)
        if is_last:
            self.stream.flush()

    def decode(self, target: Sequence[int], max_new_tokens: int) -> int:
        block_size = self.stream.max_block_size
        forced_tokens = [*target, *[EOS_ID] * block_size]
        calls = []

        def predict(tokens: list[int], position: int) -> Prediction:
            logits, attention = self.stream.score(tokens, position)
            calls.append(logits.argmax(axis=1))
            return Prediction(forced_tokens[position : position + len(tokens)], attention)

        self.draft = decode_greedily(predict, max_new_tokens, None, block_size, self.draft).tokens
        assert self.draft == list(target)
        return len(calls)


class UpstreamReplayer:
    """Moonshine's runtime: one call verifies the draft, one rebuilds the cache on a mismatch."""

    def __init__(self, graphs: UpstreamGraphs) -> None:
        self.graphs = graphs

    def start(self) -> None:
        self.stream = self.graphs.new_stream()
        self.draft = []

    def encode(self, chunk: np.ndarray, is_last: bool) -> None:
        self.stream.run_frontend(chunk)
        self.stream.encode(is_last)

    def decode(self, target: Sequence[int], max_new_tokens: int) -> int:
        if not self.stream.cross:
            return 0
        prefix_length = next(
            (i for i, (a, b) in enumerate(zip(self.draft, target, strict=False)) if a != b),
            min(len(self.draft), len(target)),
        )
        prefills = [self.draft] + (
            [self.draft[:prefix_length]] if prefix_length < len(self.draft) else []
        )
        for tokens in prefills:
            self.stream.run_decoder([BOS_ID, *tokens], 0)["logits"].argmax(axis=2)
        remaining = target[prefix_length : max_new_tokens - 1]
        for position, token in enumerate(remaining, prefix_length + 1):
            self.stream.run_decoder([token], position)["logits"].argmax()
        self.draft = list(target)
        return len(prefills) + len(remaining)


def select_segments(clips: Sequence[Clip]) -> list[np.ndarray]:
    speech = [c.samples for c in clips if STEP_SAMPLES < len(c.samples) < MAX_STEPS * STEP_SAMPLES]
    if not speech:
        raise MoonshineError("No clip lasts from 0.5 to 15.5 s. Pass at least one with --audio.")
    return speech


def open_draft_model(model: StreamingRecognizer, drafts: Path | None, report: Report) -> Recognizer:
    default_bundle = model.folder.resolve().parent.parent / "attention" / "base-en-fast"
    drafts = drafts or (default_bundle if model.stand_in and default_bundle.is_dir() else None)
    if drafts is None and model.stand_in:
        report.notes.append("Random weights give meaningless drafts. Pass a bundle with --drafts")
    report.notes.append(f"Replayed the transcripts of {(drafts or model.folder).resolve().name}")
    return find_export(drafts) if drafts else model


class UpdateTarget(NamedTuple):
    """The tokens after one step, and that step's maximum number of decoder calls."""

    tokens: list[int]
    max_calls: int


def build_update_targets(
    model: Recognizer, speech: list[np.ndarray], vocab_size: int, token_rate: float
) -> list[list[UpdateTarget]]:
    """Return each clip's target after every step, with token ids mapped below `vocab_size`."""
    log.info("Transcribing %d clips at every 0.5 s", len(speech))

    def build_target(samples: np.ndarray, step: int) -> UpdateTarget:
        sample_count = (step + 1) * STEP_SAMPLES
        max_calls = compute_max_decode_steps(sample_count / SAMPLE_RATE, token_rate)
        tokens = model.decode(samples[:sample_count], max_calls).tokens
        tokens = [t if t < vocab_size else 3 + t % (vocab_size - 3) for t in tokens]
        return UpdateTarget(tokens, max_calls)

    return [
        [build_target(samples, step) for step, _ in enumerate(split_into_steps(samples))]
        for samples in speech
    ]


def replay_updates(
    system: Replayer, clip: tuple[np.ndarray, list[UpdateTarget]]
) -> list[Timing[int]]:
    """Return each update's timing, whose result is its number of decoder calls."""
    samples, targets = clip

    def run_update(step: int, chunk: np.ndarray) -> int:
        if step == 0:
            system.start()
        system.encode(chunk, is_last=step == len(targets) - 1)
        return system.decode(*targets[step])

    return [time_call(run_update, *step) for step in enumerate(split_into_steps(samples))]
