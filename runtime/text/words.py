"""Grouping tokens into words, and the transcript types."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypedDict

from .tokens import WORD_BOUNDARY, Tokens

# Han, Hiragana and Katakana, which are written without spaces.
UNSPACED = re.compile(
    "[\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9d\U00020000-\U0003ffff]"
)
UNSPACED_LANGUAGES = ("ja", "zh")
SENTENCE_END = re.compile(r"[.!?…。！？؟][\"'”’»」』)]*$")
_OPENING_PUNCTUATION = "¿¡"
_DASHES = ("-", "–", "—", "--")


class _TimedText(TypedDict):
    text: str
    timestamp: list[float]


class Chunk(_TimedText, total=False):
    """A word, or a segment from a model without word timestamps, with its start and end.

    The default method gives each word a `confidence` from 0 to 1. Forced alignment marks reference
    words that are absent from the audio as `unspoken`, with zero duration.
    """

    confidence: float
    unspoken: bool


class TimedCue(_TimedText):
    """A reference subtitle cue. `written` maps its source format to its text with markup."""

    written: dict[str, str]


class _RequiredTranscript(TypedDict):
    text: str
    chunks: list[Chunk]


class Transcript(_RequiredTranscript, total=False):
    """A transcript. The following keys are omitted when they would be false or empty.

    `truncated` means that decoding of some speech stopped early. `untranscribed` lists the spans
    of speech without text. `cues` are the reference subtitles, after forced alignment.
    """

    truncated: bool
    untranscribed: list[list[float]]
    cues: list[TimedCue]


@dataclass
class Word:
    """`start` and `end` are token positions, fractional where one token has several words."""

    text: str
    start: float
    end: float


def is_spoken(text: str) -> bool:
    """Return whether `text` has more than punctuation and whitespace."""
    return any(
        unicodedata.category(character)[0] in "LNS"
        for character in text
        if character != WORD_BOUNDARY
    )


def strip_to_alphanumeric(text: str) -> str:
    """Normalize `text` for comparison: case-folded letters, digits and combining marks only."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] in "LNM")


def decode_characters(vocabulary: Tokens, tokens: Sequence[int]) -> list[Word]:
    """Return each character with its token span, which may cover several byte tokens."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    characters = []
    first = 0
    for index, token in enumerate(tokens):
        if not decoder.getstate()[0]:
            first = index
        text = decoder.decode(vocabulary.piece(token)).replace(WORD_BOUNDARY, " ")
        unspaced_count = len(UNSPACED.findall(text))
        consumed = 0
        for character in text:
            start, end = first, index + 1
            if unspaced_count > 1:
                start = (
                    index + min(consumed, unspaced_count - 1) / unspaced_count
                    if consumed
                    else first
                )
                consumed += bool(UNSPACED.match(character))
                end = index + max(consumed, 1) / unspaced_count
            characters.append(Word(character, start, end))
    return characters


def split_words(vocabulary: Tokens, tokens: Sequence[int], per_character: bool) -> list[Word]:
    """Split at spaces and, if `per_character`, around each character of an unspaced script."""
    words: list[Word] = []
    previous = Word(" ", 0, 0)
    for character in decode_characters(vocabulary, tokens):
        if character.text.isspace():
            previous = character
            continue
        if previous.text.isspace():
            # A whitespace-only token belongs to the following word.
            is_separate_token = not words or previous.start >= words[-1].end
            start = previous.start if is_separate_token else character.start
            words.append(Word(character.text, start, character.end))
        elif per_character and is_word_boundary(words[-1].text, character.text):
            words.append(Word(character.text, character.start, character.end))
        else:
            words[-1].text += character.text
            words[-1].end = character.end
        previous = character
    return words


def attach_punctuation(words: list[Word]) -> list[Word]:
    """Attach standalone punctuation to the previous word, or opening punctuation to the next."""
    merged: list[Word] = []
    prefix = ""
    for word in words:
        if is_spoken(word.text):
            merged.append(Word(prefix + word.text, word.start, word.end))
            prefix = ""
        elif prefix or not merged or _is_prefix_mark(merged[-1], word):
            prefix += word.text + " "
        else:
            merged[-1].text += " " + word.text
    if prefix and merged:
        merged[-1].text += " " + prefix.rstrip()
    return merged


def join_words(texts: Sequence[str]) -> str:
    """Join `texts` with spaces, except between characters of an unspaced script."""
    parts = list(texts[:1])
    for before, after in pairwise(texts):
        is_unspaced = _is_wide(before[-1:]) and _is_wide(after[:1])
        parts.append(after if is_unspaced else " " + after)
    return "".join(parts)


def group(
    vocabulary: Tokens, tokens: Sequence[int], spans: Sequence[Sequence[float]], mode: str = "words"
) -> list[Chunk]:
    """Merge token spans into timed words; mode "chars" splits unspaced scripts per character."""
    if mode not in ("words", "chars"):
        raise ValueError(f'mode must be "words" or "chars", got {mode!r}')

    def interpolate_time(position: float, is_end: bool) -> float:
        index = int(position) - (is_end and position == int(position))
        start, end = spans[index]
        return start + (end - start) * (position - index)

    words = split_words(vocabulary, tokens, per_character=mode == "chars")
    times = [[interpolate_time(w.start, False), interpolate_time(w.end, True)] for w in words]
    for earlier, later in pairwise(times):
        if earlier[1] > later[0]:
            earlier[1] = later[0] = (earlier[1] + later[0]) / 2
    return [make_chunk(word.text, *span) for word, span in zip(words, times, strict=True)]


def make_chunk(text: str, start: float, end: float) -> Chunk:
    return {"text": text, "timestamp": [round(float(start), 3), round(float(end), 3)]}


def _is_prefix_mark(before: Word, mark: Word) -> bool:
    """Return whether `mark` is opening punctuation, or a speaker-change dash after a sentence."""
    is_speaker_dash = mark.text in _DASHES and bool(SENTENCE_END.search(before.text))
    return is_speaker_dash or _is_opening_mark(mark.text[-1])


def _is_opening_mark(character: str) -> bool:
    return character in _OPENING_PUNCTUATION or unicodedata.category(character) in ("Ps", "Pi")


def _is_wide(character: str) -> bool:
    is_punctuation = "\u3001" <= character <= "\u301f" or "！" <= character <= "？"
    return is_punctuation or bool(UNSPACED.match(character))


def is_word_boundary(word: str, character: str) -> bool:
    """Return whether `character` starts a new word after `word` without a space."""
    if not is_spoken(word) or not (is_spoken(character) or _is_opening_mark(character)):
        return False
    return bool(UNSPACED.match(character) or UNSPACED.search(word)) or _is_wide(word[-1])
