"""Formatting a transcript as JSON, SubRip, WebVTT or plain text."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

from ..files import format_json
from .words import SENTENCE_END, Chunk, Transcript, join_words, make_chunk

LINE_COLUMNS = 42
_MAX_CUE_SECONDS = 7.0
_CUE_PAUSE_SECONDS = 0.7
_MIN_CUE_SECONDS = 1.0
_CLAUSE_END = re.compile(r"[,;:、，；：،—][\"'”’»」』)]*$")
_ABBREVIATION = re.compile(r"(Mrs?|Ms|Dr|Prof|St|Sra?|Dra|vs|[A-Z])\.")
# "U.K." and "a.m." may or may not end a sentence, even before a capital letter.
_INITIALS = re.compile(r"([^\W\d]\.){2,}")
# English, Spanish and German function words, which should stay with the next word.
_FUNCTION_WORDS = frozenset(
    """a an the of to in on at by for with from and or but my your his its our their
    el la los las un una de del en con por para y
    der die das den dem ein eine einen einem und mit von zu im""".split()  # noqa: SIM905
)
_FUNCTION_WORD_PENALTY = 2.0


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def build_cues(chunks: list[Chunk]) -> list[Cue]:
    """Group words into cues of at most two lines, broken at pauses and punctuation."""
    groups = [cue for sentence in _split_sentences(chunks) for cue in _split_into_cues(sentence)]
    spans = extend_for_readability([(g[0]["timestamp"][0], g[-1]["timestamp"][1]) for g in groups])
    return [
        Cue(*span, _wrap_lines(words) or [_join_chunks(words)])
        for words, span in zip(groups, spans, strict=True)
    ]


def extend_for_readability(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Extend each span but the last to _MIN_CUE_SECONDS, at most to the next span's start."""
    extended = []
    for (start, end), next_span in zip_longest(spans, spans[1:]):
        if next_span:
            end = min(max(end, start + _MIN_CUE_SECONDS), next_span[0])
        extended.append((start, max(end, start + 0.001)))
    return extended


def format_srt(transcript: Transcript) -> str:
    # SubRip has no escapes. A zero-width word joiner stops a tag or an arrow from being parsed.
    markup = re.compile(r"<(?=[\w/])|\{(?=[\w\\])|--(?=>)")
    cues = _render_cues(transcript, "srt", lambda text: markup.sub("\\g<0>\u2060", text))
    return "".join(
        f"{number}\n{_format_cue_time(start, ',')} --> {_format_cue_time(end, ',')}\n{text}\n\n"
        for number, (start, end, text) in enumerate(cues, 1)
    )


def format_vtt(transcript: Transcript) -> str:
    cues = _render_cues(transcript, "vtt", lambda text: html.escape(text, quote=False))
    return "WEBVTT\n\n" + "".join(
        f"{_format_cue_time(start, '.')} --> {_format_cue_time(end, '.')}\n{text}\n\n"
        for start, end, text in cues
    )


def _render_cues(
    transcript: Transcript, file_format: str, escape: Callable[[str], str]
) -> Iterator[tuple[float, float, str]]:
    """Yield (start, end, text). Reference cues keep their lines and, per format, their markup."""
    if "cues" in transcript:
        for source_cue in transcript["cues"]:
            start, end = source_cue["timestamp"]
            yield start, end, source_cue["written"].get(file_format) or escape(source_cue["text"])
        return
    for cue in build_cues([chunk for chunk in transcript["chunks"] if not chunk.get("unspoken")]):
        yield cue.start, cue.end, escape("\n".join(cue.lines))


OUTPUT_FORMATS: dict[str, Callable[[Transcript], str]] = {
    "json": format_json,
    "srt": format_srt,
    "vtt": format_vtt,
    "txt": lambda transcript: transcript["text"] + "\n",
}


def _split_sentences(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    sentence: list[Chunk] = []
    for word in (part for chunk in chunks for part in _split_long_chunk(chunk)):
        if sentence:
            is_long = _count_columns(_join_chunks(sentence[-20:])) > LINE_COLUMNS // 3
            is_pause = _measure_pause(sentence[-1], word) >= _CUE_PAUSE_SECONDS
            if is_pause or (is_long and _is_sentence_end(sentence[-1], word)):
                yield sentence
                sentence = []
        sentence.append(word)
    if sentence:
        yield sentence


def _split_long_chunk(chunk: Chunk) -> list[Chunk]:
    """Split a segment-level chunk wider than a line into words, interpolating their times."""
    text = " ".join(chunk["text"].split())
    start, end = chunk["timestamp"]
    if _count_columns(text) <= LINE_COLUMNS:
        return [make_chunk(text, start, end)] if text else []
    char_seconds = (end - start) / len(text)
    return [
        make_chunk(word[0], start + word.start() * char_seconds, start + word.end() * char_seconds)
        for word in re.finditer(rf"[^\s\u3000-\u9fff]+|\S{{1,{LINE_COLUMNS // 4}}}", text)
    ]


def _split_into_cues(words: list[Chunk]) -> Iterator[list[Chunk]]:
    """Split a sentence into cues. Each split considers at most 3 * LINE_COLUMNS words."""
    start = 0
    while start < len(words):
        part = words[start : start + 3 * LINE_COLUMNS]
        while len(part) > 1 and (
            part[-1]["timestamp"][1] - part[0]["timestamp"][0] > _MAX_CUE_SECONDS
            or not _wrap_lines(part)
        ):
            part = part[: _rank_breaks(part)[0]]
        yield part
        start += len(part)


def _wrap_lines(words: list[Chunk]) -> list[str] | None:
    columns = _count_columns(_join_chunks(words))
    if columns <= LINE_COLUMNS:
        return [_join_chunks(words)]
    for cut in _rank_breaks(words) if columns <= 2 * LINE_COLUMNS + 1 else ():
        lines = [_join_chunks(words[:cut]), _join_chunks(words[cut:])]
        if max(map(_count_columns, lines)) <= LINE_COLUMNS:
            return lines
    return None


def _rank_breaks(words: list[Chunk]) -> list[int]:
    """Return the break indices, best first: near the middle, at punctuation or at a pause."""
    scores = {}
    for cut, (before, after) in enumerate(pairwise(words), 1):
        bonus = 2 * _is_sentence_end(before, after) + bool(_CLAUSE_END.search(before["text"]))
        if before["text"].lower() in _FUNCTION_WORDS or _ABBREVIATION.fullmatch(before["text"]):
            bonus -= _FUNCTION_WORD_PENALTY
        scores[cut] = bonus + 3 * _measure_pause(before, after) - 3.5 * abs(cut / len(words) - 0.5)
    return sorted(scores, key=lambda cut: -scores[cut])


def _is_sentence_end(word: Chunk, after: Chunk) -> bool:
    text = word["text"].lstrip("\"'“‘«(")
    if _INITIALS.fullmatch(text):
        return after["text"][:1].isupper() and _measure_pause(word, after) >= _CUE_PAUSE_SECONDS / 2
    has_terminator = bool(SENTENCE_END.search(text)) and not _ABBREVIATION.fullmatch(text)
    return has_terminator and not after["text"][:1].islower()


def _measure_pause(before: Chunk, after: Chunk) -> float:
    return after["timestamp"][0] - before["timestamp"][1]


def _join_chunks(words: list[Chunk]) -> str:
    return join_words([word["text"] for word in words])


def _count_columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _format_cue_time(seconds: float, separator: str) -> str:
    total, millis = divmod(round(seconds * 1000), 1000)
    return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}{separator}{millis:03}"
