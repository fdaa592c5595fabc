"""Scoring transcripts and word timestamps against a reference."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..runtime.audio.manifest import TimedWord
from ..runtime.text.words import UNSPACED_LANGUAGES, Chunk

_CER_LANGUAGES = (*UNSPACED_LANGUAGES, "bo", "dz", "km", "lo", "my", "th", "wuu", "yue")
_RESAMPLE_COUNT = 2000
# With fewer clips, the bootstrap distribution is too narrow to be meaningful.
_MIN_BOOTSTRAP_CLIPS = 10


def normalize_text(text: str) -> str:
    """NFKC, lower case, no punctuation and single spaces."""
    folded = unicodedata.normalize("NFKC", text).lower()
    return " ".join("".join(c for c in folded if unicodedata.category(c)[0] != "P").split())


def get_error_unit(language: str) -> Literal["word", "character"]:
    """Return the unit of the error rate: characters for languages written without spaces."""
    return "character" if language in _CER_LANGUAGES else "word"


def split_units(text: str, language: str) -> Sequence[str]:
    words = normalize_text(text).split()
    return "".join(words) if get_error_unit(language) == "character" else words


def count_errors(reference: str, text: str, language: str) -> tuple[int, int]:
    """Return the edit distance between `text` and `reference`, and the length of `reference`."""
    expected = split_units(reference, language)
    return Levenshtein.distance(expected, split_units(text, language)), len(expected)


def compute_error_rate(
    references: Iterable[str], texts: Iterable[str], language: str = ""
) -> float:
    """Return the total edit distance of `texts`, divided by the total length of `references`."""
    counts = [count_errors(*pair, language) for pair in zip(references, texts, strict=True)]
    return sum(errors for errors, _ in counts) / max(sum(length for _, length in counts), 1)


def bootstrap_paired_interval(
    errors: Sequence[int], baseline_errors: Sequence[int], lengths: Sequence[int]
) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the error rate minus the baseline's.

    The arguments are per-clip counts. Clips are resampled with replacement, in pairs.
    """
    if len(lengths) < _MIN_BOOTSTRAP_CLIPS:
        return None
    columns = np.array([np.subtract(errors, baseline_errors), lengths])
    rng = np.random.default_rng(0)
    differences = []
    for _ in range(_RESAMPLE_COUNT):
        indices = rng.integers(len(lengths), size=len(lengths))
        difference, length = columns[:, indices].sum(axis=1)
        differences.append(difference / max(length, 1))
    low, high = np.quantile(differences, (0.025, 0.975))
    return float(low), float(high)


def format_word_diff(reference: str, text: str, language: str) -> str:
    """Return `reference` with the deletions in `text` as [-this-] and insertions as {+this+}."""
    expected, actual = split_units(reference, language), split_units(text, language)
    separator = " " if get_error_unit(language) == "word" else ""
    parts = []
    for edit in Levenshtein.opcodes(expected, actual):
        old = separator.join(expected[edit.src_start : edit.src_end])
        new = separator.join(actual[edit.dest_start : edit.dest_end])
        changed = (f"[-{old}-]" if old else "") + (f"{{+{new}+}}" if new else "")
        parts.append(old if edit.tag == "equal" else changed)
    return separator.join(parts)


def match_words(expected: Sequence[str], actual: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of the aligned words that are equal after normalization."""
    normalized = (list(map(normalize_text, words)) for words in (expected, actual))
    blocks = Levenshtein.editops(*normalized).as_matching_blocks()
    return [(block.a + i, block.b + i) for block in blocks for i in range(block.size)]


def compute_boundary_errors(expected: Sequence[TimedWord], chunks: Sequence[Chunk]) -> np.ndarray:
    """Return actual minus expected start and end of each matched word, in seconds: [words, 2]."""
    pairs = match_words([word.text for word in expected], [chunk["text"] for chunk in chunks])
    actual = np.array([chunks[j]["timestamp"] for _, j in pairs]).reshape(-1, 2)
    targets = np.array([(expected[i].start, expected[i].end) for i, _ in pairs]).reshape(-1, 2)
    return actual - targets
