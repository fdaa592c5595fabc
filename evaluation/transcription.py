"""Transcribing a data set with an export, or with the PyTorch model that it was exported from."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ..catalog.schema import Record
from ..export.registry import reopen_attention_source, reopen_streaming_source
from ..runtime.attention.layout import MIN_SAMPLES
from ..runtime.audio import audio_blocks
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE, SampleQueue, concatenate_blocks
from ..runtime.decoding import Decoded, Prediction, Recognizer, StoppingCriterion, decode_greedily
from ..runtime.errors import MoonshineError, describe_error
from ..runtime.files import AnyPath
from ..runtime.streaming.contract import MAX_TOKENS
from ..runtime.transcript.options import TranscriptionOptions
from ..runtime.transcript.parallel import Recordings
from ..runtime.transcript.results import build_transcript
from ..upstream.attention_source import load_model
from ..validate.pytorch_reference import PyTorchReference, is_streaming_model

log = logging.getLogger(__name__)

_PROGRESS_LINES = 4
Loader = Callable[[], Any]


@dataclass(frozen=True)
class Hypothesis:
    """A clip's transcript, or the error from reading its audio."""

    text: str = ""
    seconds: float = 0.0
    error: str = ""


def transcribe_clips(model: Recognizer, clips: Sequence[Clip], label: str) -> list[Hypothesis]:
    """Return each clip's text as `transcribe` gives it. `clips` must be sorted by path and span."""
    return list(_report_progress(_iter_hypotheses(model, clips), len(clips), label))


def _iter_audio(clips: Iterable[Clip]) -> Iterator[Iterable[np.ndarray]]:
    """Yield each clip's blocks. Whole files are read lazily, and a file's spans in one pass."""
    open_path, queue = None, SampleQueue([])
    for clip in clips:
        if clip.span is None:
            yield clip.read_blocks()
            continue
        if clip.path != open_path or queue.offset > round(clip.span[0] * SAMPLE_RATE):
            open_path, queue = clip.path, SampleQueue(audio_blocks(clip.path))
        try:
            yield [concatenate_blocks(clip.read_blocks(queue))]
        except MoonshineError, OSError:
            # A new lazy read raises the same error in `track_blocks`, which records it.
            open_path = None
            yield clip.read_blocks()


def _iter_hypotheses(model: Recognizer, clips: Sequence[Clip]) -> Iterator[Hypothesis]:
    lengths = [0] * len(clips)
    errors = [""] * len(clips)

    def track_blocks(index: int, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        try:
            for block in blocks:
                lengths[index] += len(block)
                yield block
        except (MoonshineError, OSError) as error:
            errors[index] = describe_error(error)

    sources = starmap(track_blocks, enumerate(_iter_audio(clips)))
    recordings = Recordings(model, sources, TranscriptionOptions())
    for index in range(len(clips)):
        text = build_transcript(recordings.iter_results(index))["text"]
        yield Hypothesis(text, lengths[index] / SAMPLE_RATE, errors[index])


def _report_progress(results: Iterable[Hypothesis], total: int, label: str) -> Iterator[Hypothesis]:
    if sys.stderr.isatty():
        console = Console(stderr=True)
        yield from track(results, escape(label), total, console=console, transient=True)
        return
    for count, result in enumerate(results, 1):
        if count * _PROGRESS_LINES // total > (count - 1) * _PROGRESS_LINES // total:
            log.info("%s: %d of %d clips", label, count, total)
        yield result


class PyTorchModel(Recognizer):
    """Runs `model` with the tokenizer and the decoding settings of `export`."""

    stand_in = False
    # PyTorch has its own intra-op thread pool.
    threads = 1

    def __init__(self, model: Any, export: Recognizer) -> None:
        self.model = model
        self.is_streaming = is_streaming_model(model)
        self.tokens = export.tokens
        self.alignment_heads = export.alignment_heads
        self.language = export.language
        self.token_rate = export.token_rate
        self.max_seconds = export.max_seconds
        self.frame_seconds = export.frame_seconds
        self.has_attention = export.has_attention

    @property
    def size(self) -> int:
        """The size of the float32 weights in bytes, with tied embeddings counted once."""
        sizes = {name: tensor.nbytes for name, tensor in self.model.state_dict().items()}
        tied_bytes = sizes["proj_out.weight"] if self.model.config.tie_word_embeddings else 0
        return sum(sizes.values()) - tied_bytes

    def load(self) -> None:
        pass

    def to_single_threaded(self) -> PyTorchModel:
        return self

    def compute_forced_attention(
        self, samples: np.ndarray, texts: list[list[int]]
    ) -> list[list[np.ndarray]]:
        raise NotImplementedError("Only forced alignment calls this, and it requires an export.")

    def decode(
        self,
        samples: np.ndarray,
        max_new_tokens: int,
        stopping_criterion: StoppingCriterion | None = None,
    ) -> Decoded:
        if len(samples) < (1 if self.is_streaming else MIN_SAMPLES):
            return Decoded()
        if self.is_streaming:
            max_new_tokens = min(max_new_tokens, MAX_TOKENS - 1)
        reference = PyTorchReference(self.model, samples)
        cache = None

        def predict(tokens: list[int], _position: int) -> Prediction:
            nonlocal cache
            output = reference.score(tokens, cache=cache)
            cache = output.cache
            attention = np.concatenate(output.cross_attentions).swapaxes(0, 1)
            logits = output.logits[:, : len(self.tokens)]
            return Prediction.from_logits(logits, attention if self.has_attention else None)

        return decode_greedily(predict, max_new_tokens, stopping_criterion)


def find_model_loaders(
    records: dict[Path, Record], checkpoints: Sequence[AnyPath], notes: list[str]
) -> dict[Path, Loader]:
    """Return a loader of each export's PyTorch model. Exports of one source share a loader."""
    loaders: dict[Path, Loader] = {}
    checkpoint_errors = dict.fromkeys(checkpoints, "")
    for directory, record in records.items():
        matches = (path for path in loaders if records[path].source.is_same_source(record.source))
        if match := next(matches, None):
            loaders[directory] = loaders[match]
            continue
        for checkpoint in (*checkpoints, None):
            try:
                loaders[directory] = _make_loader(record, checkpoint)
            except MoonshineError as error:
                if checkpoint is None:
                    notes.append(f"{directory} has no PyTorch row. {error}")
                elif checkpoint in checkpoint_errors and not checkpoint_errors[checkpoint]:
                    checkpoint_errors[checkpoint] = str(error)
            else:
                checkpoint_errors.pop(checkpoint or "", None)
                break
    if any(checkpoint_errors.values()):
        raise MoonshineError(next(filter(None, checkpoint_errors.values())))
    # Log the notes now, because the evaluation may take long.
    for note in notes:
        log.info("%s", note)
    return loaders


def _make_loader(record: Record, checkpoint: AnyPath | None) -> Loader:
    if record.job == "streaming":
        model = reopen_streaming_source(record, checkpoint).model
        return lambda: model
    source = reopen_attention_source(record, checkpoint)
    if not (source.has_pytorch_files or source.graphs_with_weights):
        raise MoonshineError(f"{source.label} has no float weights.")
    return partial(load_model, source)
