"""Forced alignment of a reference transcript.

The first pass transcribes the audio, and coarse alignment assigns the reference words to segments.
The second pass runs each segment with its words teacher-forced.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..alignment.coarse import MIN_GAP_WORDS, AlignedWord, align_words
from ..alignment.word_timestamps import Aligner
from ..audio import audio_blocks
from ..audio.samples import SAMPLE_RATE, convert_blocks
from ..audio.segments import Segment, find_speech_segments, normalize_loudness
from ..audio.vad import HOP
from ..decoding import Decoded, Recognizer
from ..errors import MoonshineError, UsageError
from ..files import AnyPath
from ..text.reference_text import ReferenceText
from ..text.subtitles import extend_for_readability
from ..text.tokens import GreedyTokenizer
from ..text.words import UNSPACED, Chunk, TimedCue, Transcript, join_words, make_chunk
from .calibrated import transcribe_segments
from .options import TranscriptionOptions
from .parallel import map_in_batches, map_in_parallel
from .results import ResultCallback

# The longest segment determines peak memory, and teacher forcing needs little context.
_MAX_ALIGNMENT_SECONDS = 14
_VAD_FRAME_RATE = SAMPLE_RATE // HOP
# Timestamp errors from pieces this short differ from those of whole tokens, so their mean is more
# accurate than either. Single letters are too far from the training distribution.
_SHORT_PIECE_LETTERS = 2
_MAX_DISAGREEMENT_SECONDS = 0.2


def align_text(
    model: Recognizer,
    audio: AnyPath | np.ndarray,
    text: str,
    options: TranscriptionOptions | None = None,
    sample_rate: int | None = None,
    on_passage: ResultCallback | None = None,
) -> Transcript:
    """Align each word of `text` (plain, SubRip or WebVTT) to `audio`, a path or an array."""
    options = options or TranscriptionOptions()
    options.validate_for(model)
    if not model.has_attention or options.method != "calibrated":
        raise UsageError("Alignment needs the default method and an export with attention outputs.")
    reference = ReferenceText.parse(text)
    if not reference.words:
        raise MoonshineError("The text has no words. Pass the transcript of the recording.")
    read = _make_segment_reader(model, audio, options, sample_rate)

    first_pass = _FirstPass()
    transcribe = partial(transcribe_segments, options=options)
    for result in chain.from_iterable(map_in_batches(transcribe, model, first_pass.record(read()))):
        first_pass.words += result.chunks
        if on_passage:
            on_passage(result)
    seconds = first_pass.spans[-1][1] if first_pass.spans else 0.0
    words = align_words(reference.words, first_pass.words, first_pass.measure_speech, seconds)

    parts = zip(read(), first_pass.group_by_segment(words), strict=True)
    align = partial(force_align_segment, GreedyTokenizer(model.tokens))
    for word, start, end in chain.from_iterable(map_in_parallel(align, model, parts)):
        word.start, word.end = start, end
    return _build_aligned_transcript(reference, words)


def _make_segment_reader(
    model: Recognizer,
    audio: AnyPath | np.ndarray,
    options: TranscriptionOptions,
    sample_rate: int | None,
) -> Callable[[], Iterator[Segment]]:
    """Return a function that reads `audio` again for each pass, so it is never all in memory."""
    max_seconds = min(options.get_max_seconds(model), _MAX_ALIGNMENT_SECONDS)
    if not isinstance(audio, str | os.PathLike):
        if options.track:
            raise UsageError("An array has no audio tracks. Omit `track`, or pass a path.")
        return lambda: find_speech_segments(convert_blocks(audio, sample_rate), max_seconds)
    if Path(audio).is_fifo():
        raise UsageError(f"{audio} is a pipe, which cannot be read twice. Save it as a file.")
    language = options.get_language(model)
    passes = count()
    # Only the first pass logs warnings about the file.
    return lambda: find_speech_segments(
        audio_blocks(audio, options.track, language, quiet=next(passes) > 0), max_seconds
    )


class _FirstPass:
    """The first pass's hypothesis words, segment spans and VAD speech frames."""

    def __init__(self) -> None:
        self.words: list[Chunk] = []
        self.spans: list[tuple[float, float]] = []
        self._speech_frames: list[int] = []

    def record(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        for segment in segments:
            self.spans.append((segment.start_seconds, segment.start_seconds + segment.seconds))
            frames = segment.start // HOP + np.flatnonzero(segment.vad.speech)
            self._speech_frames += frames.tolist()
            yield segment

    def measure_speech(self, start: float, end: float) -> float:
        first = bisect_right(self._speech_frames, start * _VAD_FRAME_RATE)
        last = bisect_right(self._speech_frames, end * _VAD_FRAME_RATE)
        return (last - first) / _VAD_FRAME_RATE

    def group_by_segment(self, words: list[AlignedWord]) -> list[list[AlignedWord]]:
        """Assign each of `words` to the segment that contains, or is nearest to, its midpoint."""
        boundaries = [(before[1] + after[0]) / 2 for before, after in pairwise(self.spans)]
        groups: list[list[AlignedWord]] = [[] for _ in self.spans]
        for word in words:
            groups[bisect_right(boundaries, (word.start + word.end) / 2)].append(word)
        return groups


def _build_aligned_transcript(reference: ReferenceText, words: list[AlignedWord]) -> Transcript:
    by_index = {word.reference_index: word for word in words}
    chunks: list[Chunk] = []
    end = 0.0
    for index, text in enumerate(reference.words):
        if word := by_index.get(index):
            start = max(word.start, end)
            end = max(word.end, start + 0.001)
            chunks.append(make_chunk(text, start, end))
        else:
            chunks.append(make_chunk(text, end, end))
            chunks[-1]["unspoken"] = True
    transcript = Transcript(text=join_words(reference.words), chunks=chunks)
    runs = groupby(words, lambda word: word.reference_index is None)
    insertions = (list(run) for is_insertion, run in runs if is_insertion)
    if gaps := [run for run in insertions if len(run) >= MIN_GAP_WORDS]:
        transcript["untranscribed"] = [[round(r[0].start, 2), round(r[-1].end, 2)] for r in gaps]
    if reference.cues:
        transcript["cues"] = _build_timed_cues(reference, chunks)
    return transcript


def _build_timed_cues(reference: ReferenceText, chunks: list[Chunk]) -> list[TimedCue]:
    """Time each cue by its words. A cue without spoken words is kept, after the previous cue."""
    spans = []
    offset = 0
    for cue in reference.cues:
        spoken = [c for c in chunks[offset : offset + cue.word_count] if not c.get("unspoken")]
        offset += cue.word_count
        last_end = spans[-1][1] if spans else 0.0
        if spoken:
            spans.append((spoken[0]["timestamp"][0], spoken[-1]["timestamp"][1]))
        else:
            spans.append((last_end, last_end))
    return [
        TimedCue(
            text=cue.text,
            timestamp=[round(time, 3) for time in span],
            written={reference.kind: cue.raw_text},
        )
        for cue, span in zip(reference.cues, extend_for_readability(spans), strict=True)
    ]


class _Tokenization(NamedTuple):
    """`word_indices` holds the index of each token's word."""

    tokens: list[int]
    word_indices: list[int]


def force_align_segment(
    tokenizer: GreedyTokenizer, model: Recognizer, part: tuple[Segment, list[AlignedWord]]
) -> list[tuple[AlignedWord, float, float]]:
    """Return each word of `part` with its start and end in seconds."""
    segment, words = part
    if not words:
        return []
    samples = normalize_loudness(segment.samples)
    tokenizations = [_tokenize_words(tokenizer, words, _SHORT_PIECE_LETTERS)]
    # If every word matches the hypothesis, the first pass has the whole-token timestamps.
    if any(word.is_interpolated for word in words):
        tokenizations.append(_tokenize_words(tokenizer, words, max_letters=None))
    coarse_times = np.array([(word.start, word.end) for word in words])
    attention = model.compute_forced_attention(samples, [tokens for tokens, _ in tokenizations])
    offset = segment.start_seconds
    piece_times, *others = (
        _compute_forced_times(model, tokenization, rows, samples, offset, coarse_times)
        for tokenization, rows in zip(tokenizations, attention, strict=True)
    )
    token_times = others[0] if others else coarse_times
    times = (token_times + piece_times) / 2
    # Short pieces can misalign. Where the two disagree, use the more robust whole-token times.
    is_outlier = np.abs(piece_times - token_times).max(axis=1) > _MAX_DISAGREEMENT_SECONDS
    times[is_outlier] = token_times[is_outlier]
    return [(word, start, end) for word, (start, end) in zip(words, times.tolist(), strict=True)]


def _tokenize_words(
    tokenizer: GreedyTokenizer, words: list[AlignedWord], max_letters: int | None
) -> _Tokenization:
    tokens: list[int] = []
    word_indices: list[int] = []
    for index, word in enumerate(words):
        # All-caps words are rare in the training data.
        text = word.text.lower() if word.text[1:].isupper() else word.text
        word_tokens = tokenizer.encode(text, not (tokens and UNSPACED.match(text)), max_letters)
        tokens += word_tokens
        word_indices += [index] * len(word_tokens)
    return _Tokenization(tokens, word_indices)


def _compute_forced_times(
    model: Recognizer,
    tokenization: _Tokenization,
    rows: list[np.ndarray],
    samples: np.ndarray,
    offset: float,
    coarse_times: np.ndarray,
) -> np.ndarray:
    """Return [words, 2] timestamps, or `coarse_times` if the tokens exceed the decoder's limit."""
    tokens, word_indices = tokenization
    times = coarse_times.copy()
    if len(rows) < len(tokens):
        return times
    aligner = Aligner(model.tokens, Decoded(tokens, rows), samples, model.frame_seconds)
    aligned_times = aligner.compute_word_times(model.alignment_heads) + offset
    previous = None
    for word, (start, end) in zip(aligner.words, aligned_times, strict=True):
        index = word_indices[int(word.start)]
        times[index] = (times[index, 0] if index == previous else start, end)
        previous = index
    return times
