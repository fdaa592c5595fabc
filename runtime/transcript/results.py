"""Per-segment results, and their assembly into a transcript."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..decoding import Decoded
from ..text.words import Chunk, Transcript, join_words

# Untranscribed spans closer than this are merged.
_SPAN_MERGE_SECONDS = 1.0


@dataclass(frozen=True)
class SegmentResult:
    start_seconds: float
    samples: np.ndarray
    decoded: Decoded
    text: str
    chunks: list[Chunk]
    # The (start, end) of audio that VAD marked as speech, but that decoded to no text.
    untranscribed: tuple[float, float] | None = None
    # The first word after the cut, as decoded from this segment's right context.
    next_word: str = ""


ResultCallback = Callable[[SegmentResult], object]


def fix_capitalization(results: Iterable[SegmentResult]) -> Iterator[SegmentResult]:
    """Lowercase a result's first word if the previous result's `next_word` is lowercase."""
    expected = ""
    for result in results:
        if expected[:1].islower() and result.chunks and _is_same_word(result, expected):
            first = result.chunks[0].copy()
            first["text"] = _lowercase_first(first["text"])
            chunks = [first, *result.chunks[1:]]
            result = replace(result, text=_lowercase_first(result.text), chunks=chunks)
        expected = result.next_word
        yield result


def _is_same_word(result: SegmentResult, expected: str) -> bool:
    """Compare only two letters, since the end of the right context may truncate `expected`."""
    word = result.chunks[0]["text"]
    return not word[1:2].isupper() and word[:2].lower() == expected[:2].lower()


def _lowercase_first(text: str) -> str:
    return text[:1].lower() + text[1:]


class TranscriptBuilder:
    """Accumulates the results' text and chunks, without retaining their audio or attention."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._transcript = Transcript(text="", chunks=[])

    def add(self, result: SegmentResult) -> None:
        if result.text:
            self._texts.append(result.text)
        self._transcript["chunks"] += result.chunks
        if not result.decoded.reached_eos:
            self._transcript["truncated"] = True
        if result.untranscribed:
            spans = self._transcript.setdefault("untranscribed", [])
            start, end = result.untranscribed
            if spans and start - spans[-1][1] < _SPAN_MERGE_SECONDS:
                start = spans.pop()[0]
            spans.append([start, end])

    def build(self) -> Transcript:
        self._transcript["text"] = join_words(self._texts)
        return self._transcript


def build_transcript(
    results: Iterable[SegmentResult], on_result: ResultCallback | None = None
) -> Transcript:
    builder = TranscriptBuilder()
    for result in results:
        builder.add(result)
        if on_result:
            on_result(result)
    return builder.build()
