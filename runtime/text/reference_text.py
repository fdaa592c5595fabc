"""Parsing a reference transcript: plain text, SubRip or WebVTT."""

import html
import re
from dataclasses import dataclass
from typing import NamedTuple

from .words import Word, attach_punctuation, is_word_boundary

MAX_TEXT_BYTES = 8 << 20
_SOUND_ANNOTATION = re.compile(r"\[[^\[\]]*\]|[♪♫]")
_CUE_TIMING = re.compile(r"\s*(?:\d+:)?\d+:\d+[,.]\d+\s*-->")
_MARKUP = re.compile(r"</?(?:[biucv]|font|ruby|rt|lang)\b[^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")


class ReferenceCue(NamedTuple):
    """A subtitle cue. `text` is plain, and `raw_text` includes the original markup."""

    text: str
    raw_text: str
    word_count: int


@dataclass(frozen=True)
class ReferenceText:
    """`kind` is the source format: "txt", "srt" or "vtt"."""

    words: list[str]
    cues: list[ReferenceCue]
    kind: str = "txt"

    @classmethod
    def parse(cls, text: str) -> "ReferenceText":
        lines = text.removeprefix("\ufeff").strip().splitlines()
        if not any(map(_CUE_TIMING.match, lines)):
            return cls(_split_reference_words(" ".join(lines)), [])
        file_format = "vtt" if lines[0].startswith("WEBVTT") else "srt"
        words: list[str] = []
        cues = []
        for raw in map("\n".join, _parse_cue_lines(lines)):
            plain = _MARKUP.sub("", raw).replace("\u2060", "")
            plain = html.unescape(plain) if file_format == "vtt" else plain
            cue_words = _split_reference_words(_SOUND_ANNOTATION.sub(" ", plain))
            words += cue_words
            cues.append(ReferenceCue(plain, raw, len(cue_words)))
        return cls(words, cues, file_format)


def _parse_cue_lines(lines: list[str]) -> list[list[str]]:
    cues: list[list[str]] = []
    is_in_cue = False
    for line in map(str.strip, lines):
        if _CUE_TIMING.match(line):
            # Without a preceding blank line, this cue's number was read as the previous cue's text.
            if is_in_cue and cues[-1] and cues[-1][-1].isdigit():
                cues[-1].pop()
            cues.append([])
            is_in_cue = True
        elif line and is_in_cue:
            cues[-1].append(line)
        elif cues and cues[-1]:
            is_in_cue = False
    return [cue for cue in cues if cue]


def _split_reference_words(text: str) -> list[str]:
    """Split as `split_words` does: at spaces, and between characters of unspaced scripts."""
    words = []
    for field in text.split():
        words.append(field[0])
        for character in field[1:]:
            if not field.isascii() and is_word_boundary(words[-1], character):
                words.append(character)
            else:
                words[-1] += character
    return [word.text for word in attach_punctuation([Word(word, 0, 0) for word in words])]
