"""Splitting audio at pauses into segments of uniform level that fit the model's input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from .samples import SAMPLE_RATE, SampleQueue
from .vad import (
    HOP,
    VadResult,
    compute_moving_average,
    detect_voice_activity,
    find_intervals,
    suppress_transients,
)

# Lengths are in 10 ms frames.
# Segments are planned over a lookahead window, whose last frames may change with more audio.
_LOOKAHEAD_FRAMES = 12000
_UNSTABLE_FRAMES = 1500
# The minimum gap that separates phrases, that is a cut candidate, and that forces a cut.
_MIN_PHRASE_GAP = 18
_MIN_CUT_GAP = 25
_FORCED_CUT_GAP = 200
# The silence that is retained around speech.
_SPEECH_MARGIN = 35
_TRIM_MARGIN = 8
_MIN_EDGE_TRIM = 50
# The minimum speech in a segment, and the minimum length of a phrase that contains a word.
_MIN_SEGMENT_SPEECH = 7
_MIN_WORD_FRAMES = 20
# The model's cost per second grows with a segment's length, so long audio gets shorter ones.
_TARGET_SEGMENT_FRAMES = 1200
# A gap's score is multiplied by _FRAGMENT_WEIGHT if a cut there leaves a shorter fragment.
_FRAGMENT_FRAMES = 200
_FRAGMENT_WEIGHT = 0.3
# A sentence may continue across a shorter gap, so the model also gets right context.
_SENTENCE_GAP = 60
_RIGHT_CONTEXT_FRAMES = 80
_MIN_BISECT_FRAMES = 150
# A gap within length / _BISECT_EDGE_DIVISOR of either end is not a bisection point.
_BISECT_EDGE_DIVISOR = 6
_POWER_SMOOTHING_FRAMES = 11

# Speech this far below its neighbors gets its own segment. Brief speech has a wider range.
_LEVEL_RANGE_DB = 24.0
_BRIEF_RANGE_DB = 1.3 * _LEVEL_RANGE_DB
_MAX_QUIET_FRAMES = 40
# In a segment of uneven level, a 1 dB level change scores as much as this many gap frames.
_CUT_SCORE_PER_DB = 5
_MIN_UNSCALED_RMS = 0.01
_TARGET_RMS = 0.1
_TARGET_PEAK = 0.95
# The DC offset is removed when RMS / offset is below this.
_MIN_RMS_TO_DC_RATIO = 10


@dataclass(frozen=True)
class Segment:
    start: int
    samples: np.ndarray
    vad: VadResult
    # Right context: the pause and the next word or two, if the speech continues past the cut.
    right_context: np.ndarray | None = None

    @property
    def start_seconds(self) -> float:
        return self.start / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def slice(self, first: int, last: int) -> "Segment":
        """Return frames `first` to `last`. The final frame includes any trailing partial frame."""
        end = None if last >= len(self.vad.level) else last * HOP
        samples = self.samples[first * HOP : end]
        return Segment(self.start + first * HOP, samples, self.vad.slice(first, last))

    def trim_silence(self) -> "Segment":
        """Return the speech with at most _TRIM_MARGIN frames of silence on each side."""
        speech = np.flatnonzero(self.vad.speech)
        return self.slice(max(int(speech[0]) - _TRIM_MARGIN, 0), int(speech[-1]) + _TRIM_MARGIN)

    def count_phrases(self) -> int:
        """Count the phrases that are long enough to contain a word."""
        return sum(end - start >= _MIN_WORD_FRAMES for start, end, _ in _find_phrases(self.vad))

    def has_speech(self) -> bool:
        return int(self.vad.speech.sum()) >= _MIN_SEGMENT_SPEECH


class _Phrase(NamedTuple):
    start: int
    end: int
    peak: float


def find_speech_segments(blocks: Iterable[np.ndarray], max_seconds: float) -> Iterator[Segment]:
    """Yield segments of at most `max_seconds` in order, omitting silence and stationary noise."""
    queue = SampleQueue(blocks)
    max_frames = int(max_seconds * SAMPLE_RATE) // HOP - 1
    lookahead = max(_LOOKAHEAD_FRAMES, max_frames + 2 * _UNSTABLE_FRAMES)
    stable_end = lookahead - _UNSTABLE_FRAMES
    is_last = False
    while not is_last:
        samples, is_last = queue.peek(lookahead * HOP)
        samples = suppress_transients(samples)
        window = Segment(queue.offset, samples, detect_voice_activity(samples))
        next_start = stable_end
        is_single_segment = not queue.offset and len(samples) <= max_frames * HOP
        target_frames = max_frames if is_single_segment else _TARGET_SEGMENT_FRAMES
        spans = _plan_segments(window.vad, max_frames, target_frames)
        for (first, last), next_span in zip_longest(spans, spans[1:]):
            if not is_last and last > stable_end:
                next_start = min(next_start, first)
                break
            if (segment := window.slice(first, last)).has_speech():
                following = _get_right_context(window, (first, last), next_span, max_frames)
                yield replace(segment, right_context=following)
        queue.skip(next_start * HOP)


def bisect_segment(segment: Segment) -> list[Segment]:
    """Split at the longest pause near the middle. Return [] if `segment` is too short."""
    level = segment.vad.level
    if len(level) < _MIN_BISECT_FRAMES:
        return []
    edge = len(level) // _BISECT_EDGE_DIVISOR
    gaps = [
        (before.end, after.start)
        for before, after in pairwise(_find_phrases(segment.vad))
        if edge < after.start and before.end < len(level) - edge
    ]
    start, end = max(gaps, key=lambda gap: gap[1] - gap[0], default=(0, len(level)))
    cut = find_quietest_frame(level, start, end)
    return [segment.slice(0, cut), segment.slice(cut, len(level))]


def normalize_loudness(samples: np.ndarray) -> np.ndarray:
    """Remove DC and scale to _TARGET_RMS, unless RMS, peak and DC offset are already in range."""
    centered = samples - samples.mean()
    rms = float(np.sqrt(centered @ centered / len(samples)))
    peak = float(np.abs(centered).max())
    has_small_dc = abs(samples.mean()) < rms / _MIN_RMS_TO_DC_RATIO
    if not rms or (rms > _MIN_UNSCALED_RMS and peak <= 1 and has_small_dc):
        return samples
    return centered * min(_TARGET_RMS / rms, _TARGET_PEAK / peak)


def _get_right_context(
    window: Segment, span: tuple[int, int], next_span: tuple[int, int] | None, max_frames: int
) -> np.ndarray | None:
    """Return the audio after `span`, or None if a long pause or a level change follows it."""
    if next_span is None:
        return None
    level, speech = window.vad.level, window.vad.speech
    before, after = (start + np.flatnonzero(speech[start:end]) for start, end in (span, next_span))
    if not len(after) or after[0] - before[-1] > _SENTENCE_GAP:
        return None
    end = min(after[0] + _RIGHT_CONTEXT_FRAMES, span[0] + max_frames, len(level))
    if end - after[0] < _MIN_WORD_FRAMES:
        return None
    if abs(level[before].max() - level[after[0] : end].max()) > _LEVEL_RANGE_DB:
        return None
    return window.samples[span[1] * HOP : end * HOP]


def _plan_segments(vad: VadResult, max_frames: int, target_frames: int) -> list[tuple[int, int]]:
    level = vad.level
    phrases = _find_phrases(vad)
    if not phrases:
        return []
    groups = _group_phrases(phrases, max_frames - 2 * _SPEECH_MARGIN, target_frames)
    cuts = [find_quietest_frame(level, a[-1].end, b[0].start) for a, b in pairwise(groups)]
    spans = []
    for group, (low, high) in zip(groups, pairwise([0, *cuts, len(level)]), strict=True):
        first = max(low, group[0].start - _SPEECH_MARGIN)
        last = min(high, group[-1].end + _SPEECH_MARGIN)
        # Trimming a few frames at either end saves no time, and may remove a quiet sound.
        first = 0 if not low and first < _MIN_EDGE_TRIM else first
        last = high if len(level) - last < _MIN_EDGE_TRIM and high == len(level) else last
        while last - first > max_frames:
            cut = find_quietest_frame(level, first, first + max_frames)
            spans.append((first, cut))
            first = cut
        spans.append((first, last))
    return spans


def _find_phrases(vad: VadResult) -> list[_Phrase]:
    spans: list[tuple[int, int]] = []
    for start, end in find_intervals(vad.speech):
        is_continued = spans and start - spans[-1][1] < _MIN_PHRASE_GAP
        spans.append((spans.pop()[0] if is_continued else start, end))
    phrases = [_Phrase(start, end, float(vad.level[start:end].max())) for start, end in spans]

    def is_noise_burst(index: int) -> bool:
        """Return whether a phrase is short and far quieter than its neighbors."""
        phrase = phrases[index]
        neighbors = phrases[max(index - 1, 0) : index] + phrases[index + 1 : index + 2]
        threshold = min((p.peak for p in neighbors), default=-np.inf) - _LEVEL_RANGE_DB
        return phrase.peak < threshold and phrase.end - phrase.start < _MIN_WORD_FRAMES

    return [phrase for index, phrase in enumerate(phrases) if not is_noise_burst(index)]


def _group_phrases(
    phrases: list[_Phrase], max_frames: int, target_frames: int
) -> list[list[_Phrase]]:
    """Split at the highest-scoring gap until every group is short enough and of uniform level."""
    if len(phrases) == 1:
        return [phrases]
    starts, ends, peaks = map(np.array, zip(*phrases, strict=True))
    gaps = starts[1:] - ends[:-1]
    length = ends[-1] - starts[0]
    leaves_fragment = np.minimum(ends[:-1] - starts[0], ends[-1] - starts[1:]) < _FRAGMENT_FRAMES
    scores = gaps * np.where(leaves_fragment, _FRAGMENT_WEIGHT, 1)
    if gaps.max() >= _FORCED_CUT_GAP:
        scores = gaps
    elif _has_uneven_level(peaks, ends - starts):
        scores = gaps + _CUT_SCORE_PER_DB * np.abs(np.diff(peaks))
    elif length <= max_frames and (length <= target_frames or scores.max() < _MIN_CUT_GAP):
        return [phrases]
    split = int(np.argmax(scores)) + 1
    sides = phrases[:split], phrases[split:]
    return [group for side in sides for group in _group_phrases(side, max_frames, target_frames)]


def _has_uneven_level(peaks: np.ndarray, lengths: np.ndarray) -> bool:
    """Return whether some phrases are too quiet for the rest, allowing a brief fade-out."""
    attenuation = peaks.max() - peaks
    quiet_frames = lengths[attenuation > _LEVEL_RANGE_DB].sum()
    return attenuation.max() > _BRIEF_RANGE_DB or quiet_frames > _MAX_QUIET_FRAMES


def find_quietest_frame(level: np.ndarray, start: int, end: int) -> int:
    """Return the quietest frame in the middle half, as the ends may contain weak phonemes."""
    inset = (end - start) // 4
    power = compute_moving_average(10 ** (level[start:end] / 10), _POWER_SMOOTHING_FRAMES)
    return start + inset + int(np.argmin(power[inset : end - start - inset]))
