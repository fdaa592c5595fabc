"""The "whisper" and "moonshine" methods: the published bundle's pipeline, bugs included."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..alignment.dtw import token_spans
from ..audio.samples import SAMPLE_RATE, SampleQueue
from ..audio.vad import HOP, compute_frame_levels, compute_moving_average
from ..decoding import Recognizer, count_repeated_tail
from ..text.tokens import compute_max_new_tokens
from ..text.words import UNSPACED_LANGUAGES, Chunk, group, make_chunk
from .options import TranscriptionOptions
from .results import SegmentResult

_CUT_SEARCH_SECONDS = 5.0
_WINDOW_TARGET_RMS = 0.1
_VOICED_RANGE_DB = 35.0


def split_into_windows(
    blocks: Iterable[np.ndarray], max_seconds: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (offset, samples) windows, cut at the quietest frame shortly before `max_seconds`."""
    queue = SampleQueue(blocks)
    max_samples = int(max_seconds * SAMPLE_RATE)
    search_start = max_samples - int(min(_CUT_SEARCH_SECONDS, max_seconds / 2) * SAMPLE_RATE)
    is_last = False
    while not is_last:
        samples, is_last = queue.peek(max_samples)
        if not is_last:
            levels = compute_frame_levels(samples[search_start:])
            power = compute_moving_average(10 ** (levels / 10), 5)
            samples = samples[: search_start + int(power.argmin()) * HOP + HOP // 2]
        yield queue.offset, samples
        queue.skip(len(samples))


def transcribe_window(
    model: Recognizer, window: tuple[int, np.ndarray], options: TranscriptionOptions
) -> list[SegmentResult]:
    start, samples = window
    seconds = len(samples) / SAMPLE_RATE
    offset = start / SAMPLE_RATE
    if options.normalize and samples.any():
        rms = np.sqrt(np.mean(np.square(samples, dtype=float)))
        samples = samples * np.float32(_WINDOW_TARGET_RMS / rms)
    max_new_tokens = compute_max_new_tokens(seconds, options.get_token_rate(model))
    decoded = model.decode(samples, max_new_tokens, lambda tokens, _: _count_repeats(tokens) > 0)
    if not decoded.reached_eos:
        token_count = len(decoded.tokens) - _count_repeats(decoded.tokens)
        decoded = decoded.truncate(token_count, reached_eos=False)
    chunks = []
    if decoded.tokens:
        attention = np.stack(decoded.attention)
        frame_seconds = seconds / attention.shape[-1]
        spans = token_spans(attention, len(decoded.tokens), frame_seconds, options.method)
        per_character = options.get_language(model) in UNSPACED_LANGUAGES
        chunks = group(model.tokens, decoded.tokens, spans, "chars" if per_character else "words")
        chunks = _trim_chunks(chunks, samples) if options.trim else chunks
    chunks = [make_chunk(c["text"], *(offset + time for time in c["timestamp"])) for c in chunks]
    return [SegmentResult(offset, samples, decoded, model.tokens.text(decoded.tokens), chunks)]


def _count_repeats(tokens: list[int]) -> int:
    """Count trailing repeats: 10 or more copies of one token, or 4 or more of 2 to 4 tokens."""
    if len(set(tokens[-4:])) == 1:
        return count_repeated_tail(tokens, 10, range(1, 2))
    return count_repeated_tail(tokens, 4, range(2, 5))


def _trim_chunks(chunks: list[Chunk], samples: np.ndarray) -> list[Chunk]:
    level = compute_frame_levels(samples)
    hop_seconds = HOP / SAMPLE_RATE
    voiced = np.flatnonzero(level > np.percentile(level, 95) - _VOICED_RANGE_DB) * hop_seconds
    trimmed = []
    for chunk in chunks:
        start, end = chunk["timestamp"]
        inside = voiced[(voiced + hop_seconds > start + 1e-6) & (voiced < end - 1e-6)]
        if len(inside):
            start, end = max(start, inside[0]), min(end, inside[-1] + hop_seconds)
        trimmed.append(make_chunk(chunk["text"], start, end))
    return trimmed
