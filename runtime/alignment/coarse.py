"""Coarse alignment: matching a reference transcript's words with the hypothesis."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise, starmap

from ..errors import MoonshineError
from ..text.words import SENTENCE_END, Chunk, strip_to_alphanumeric

# Below this fraction of matched words, the reference belongs to another recording.
_MIN_MATCHED_FRACTION = 0.35
# A shorter run of insertions or deletions is a recognition error, not a missing passage.
MIN_GAP_WORDS = 4
_MAX_WORDS_PER_SECOND = 6.5
# Misrecognized words still exceed this character similarity to the reference words.
_MIN_GAP_SIMILARITY = 0.42
_MAX_SPLIT_SEARCH_WORDS = 12

# Returns the seconds of speech between a start time and an end time.
SpeechMeter = Callable[[float, float], float]
# A shared n-gram of this length is not a chance match, even in hours of speech.
_ANCHOR_WORDS = 4
# Each reference n-gram is paired with at most this many of its hypothesis occurrences.
_MAX_ANCHOR_OCCURRENCES = 64
# Matching between anchors takes quadratic time, so longer spans are skipped.
_MAX_DIFF_WORDS = 400
# Unrelated sentences reach up to this word match ratio.
_CHANCE_MATCH_RATIO = 0.25
# A word's (reference index, hypothesis index).
Match = tuple[int, int]


@dataclass
class AlignedWord:
    """A spoken word. `reference_index` is None if the reference lacks it."""

    text: str
    start: float
    end: float
    reference_index: int | None = None
    is_interpolated: bool = False


def align_words(
    reference: Sequence[str], hypothesis: Sequence[Chunk], meter: SpeechMeter, duration: float
) -> list[AlignedWord]:
    """Return the spoken words in order, omitting reference words that were not spoken."""
    normalized = [strip_to_alphanumeric(word) for word in reference]
    matches = find_matches(normalized, [strip_to_alphanumeric(word["text"]) for word in hypothesis])
    if len(matches) < max(_MIN_MATCHED_FRACTION * min(len(reference), len(hypothesis)), 1):
        raise MoonshineError(
            f"The text does not match this recording: the model recognized {len(matches)} of its "
            f"{len(reference)} words. Check both files, the audio track and the model's language."
        )
    _shift_to_sentence_boundaries(matches, reference, normalized)
    aligned: list[AlignedWord] = []
    boundaries = [(-1, -1), *matches, (len(reference), len(hypothesis))]
    for (i, j), (next_i, next_j) in pairwise(boundaries):
        start = hypothesis[j]["timestamp"][1] if j >= 0 else 0.0
        end = hypothesis[next_j]["timestamp"][0] if next_j < len(hypothesis) else duration
        gap = _UnmatchedSpan(reference, range(i + 1, next_i), hypothesis[j + 1 : next_j])
        aligned += gap.align(start, end, meter)
        if next_j < len(hypothesis):
            aligned.append(_to_aligned_word(hypothesis[next_j], next_i))
    return aligned


def _to_aligned_word(chunk: Chunk, reference_index: int | None = None) -> AlignedWord:
    start, end = chunk["timestamp"]
    return AlignedWord(chunk["text"], start, end, reference_index)


def _shift_to_sentence_boundaries(
    matches: list[Match], reference: Sequence[str], normalized: list[str]
) -> None:
    """Move matches from the start of an unspoken sentence to a next one with the same prefix."""
    for index in range(1, len(matches)):
        skipped = matches[index][0] - matches[index - 1][0] - 1
        for count in range(1, min(index, MIN_GAP_WORDS) + 1) if skipped >= MIN_GAP_WORDS else ():
            i = matches[index - count][0]
            if SENTENCE_END.search(reference[i]) or normalized[i] != normalized[i + skipped]:
                break
            if i == 0 or SENTENCE_END.search(reference[i - 1]):
                moved = matches[index - count : index]
                matches[index - count : index] = [(ref + skipped, hyp) for ref, hyp in moved]
                break


@dataclass(frozen=True)
class _UnmatchedSpan:
    """The reference words at `indices` and the `hypothesis` words between two matches."""

    reference: Sequence[str]
    indices: range
    hypothesis: Sequence[Chunk]

    def align(self, start: float, end: float, meter: SpeechMeter) -> list[AlignedWord]:
        indices, hypothesis = self.indices, self.hypothesis
        is_unrelated = (
            min(len(indices), len(hypothesis)) >= 2 * MIN_GAP_WORDS
            and self._compute_similarity(indices, hypothesis) < _MIN_GAP_SIMILARITY
        )
        if not indices or is_unrelated:
            return list(map(_to_aligned_word, hypothesis))
        if len(hypothesis) - len(indices) >= MIN_GAP_WORDS:
            # The reference omits a passage. Its words match recognition errors on either side.
            left, right = self._align_ends(len(indices))
            skipped = hypothesis[len(left) : len(hypothesis) - len(right)]
            return [*left, *map(_to_aligned_word, skipped), *right]
        max_words = _MAX_WORDS_PER_SECOND * meter(start, end)
        if len(indices) - len(hypothesis) >= MIN_GAP_WORDS and len(indices) > max_words:
            # Too many words for the speech duration: only those at both ends were spoken.
            left, right = self._align_ends(len(hypothesis))
            return left + right
        return self._interpolate(indices, hypothesis or [Chunk(text="", timestamp=[start, end])])

    def _align_ends(self, count: int) -> tuple[list[AlignedWord], list[AlignedWord]]:
        """Align `count` words, split between the span's two ends for maximum similarity."""

        def score_split(before: int) -> float:
            left, right = starmap(self._compute_similarity, self._slice_ends(before, count))
            return before * left + (count - before) * right

        splits = range(count + 1) if count <= _MAX_SPLIT_SEARCH_WORDS else (0, count)
        left, right = self._slice_ends(max(splits, key=score_split), count)
        return self._interpolate(*left), self._interpolate(*right)

    def _slice_ends(self, before: int, count: int) -> list[tuple[range, Sequence[Chunk]]]:
        """Return the first `before` and the last `count - before` words of both sides."""
        indices, hypothesis, after = self.indices, self.hypothesis, count - before
        return [
            (indices[:before], hypothesis[:before]),
            (indices[len(indices) - after :], hypothesis[len(hypothesis) - after :]),
        ]

    def _compute_similarity(self, indices: range, hypothesis: Sequence[Chunk]) -> float:
        count = 4 * _MAX_SPLIT_SEARCH_WORDS
        expected = strip_to_alphanumeric("".join(self.reference[i] for i in indices[:count]))
        actual = strip_to_alphanumeric("".join(chunk["text"] for chunk in hypothesis[:count]))
        return SequenceMatcher(None, expected, actual, autojunk=False).ratio()

    def _interpolate(self, indices: range, hypothesis: Sequence[Chunk]) -> list[AlignedWord]:
        """Divide the `hypothesis` word intervals, without pauses, among the words at `indices`."""
        aligned = []
        for position, index in enumerate(indices):
            first, last = (k * len(hypothesis) / len(indices) for k in (position, position + 1))
            chunk_index = int((first + last) / 2)
            start, end = hypothesis[chunk_index]["timestamp"]
            word_start = start + (end - start) * max(first - chunk_index, 0)
            word_end = start + (end - start) * min(last - chunk_index, 1)
            text = self.reference[index]
            aligned.append(AlignedWord(text, word_start, word_end, index, is_interpolated=True))
        return aligned


def find_matches(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Match]:
    """Return the index pairs of equal words, increasing in both, in near-linear time."""
    bounds = [(-1, -1), *_find_anchors(reference, hypothesis), (len(reference), len(hypothesis))]
    matches = []
    for (i, j), (next_i, next_j) in pairwise(bounds):
        between = _match_between_anchors(reference[i + 1 : next_i], hypothesis[j + 1 : next_j])
        matches += [(i + 1 + a, j + 1 + b) for a, b in between]
        matches.append((next_i, next_j))
    return matches[:-1]


def _find_anchors(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Match]:
    """Return the longest chain of shared n-gram start indices that increases on both sides."""
    positions = defaultdict(list)
    for j in range(len(hypothesis) - _ANCHOR_WORDS + 1):
        positions[tuple(hypothesis[j : j + _ANCHOR_WORDS])].append(j)
    # Per chain length: the smallest final hypothesis index, and that chain as a linked list.
    ends: list[int] = []
    chains: list[tuple] = []
    for i in range(len(reference) - _ANCHOR_WORDS + 1):
        occurrences = positions.get(tuple(reference[i : i + _ANCHOR_WORDS]), [])
        if len(occurrences) > _MAX_ANCHOR_OCCURRENCES:
            # Keep the occurrences nearest to the same relative position in the hypothesis.
            nearest = bisect_left(occurrences, i * len(hypothesis) // len(reference))
            start = max(nearest - _MAX_ANCHOR_OCCURRENCES // 2, 0)
            occurrences = occurrences[start : start + _MAX_ANCHOR_OCCURRENCES]
        for j in reversed(occurrences):
            length = bisect_left(ends, j)
            if length == len(ends) or j < ends[length]:
                ends[length : length + 1] = [j]
                chains[length : length + 1] = [((i, j), chains[length - 1] if length else None)]
    anchors = []
    chain = chains[-1] if chains else None
    while chain:
        match, chain = chain
        anchors.append(match)
    return anchors[::-1]


def _match_between_anchors(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Match]:
    """Match the words between two anchors, except chance matches in a sentence one side lacks."""
    prefix = _count_common_prefix(reference, hypothesis)
    suffix = _count_common_prefix(reference[prefix:][::-1], hypothesis[prefix:][::-1])
    matches = [(k, k) for k in range(prefix)]
    a = reference[prefix : len(reference) - suffix]
    b = hypothesis[prefix : len(hypothesis) - suffix]
    if a and b and max(len(a), len(b)) <= _MAX_DIFF_WORDS:
        is_unbalanced = abs(len(a) - len(b)) >= _ANCHOR_WORDS
        matcher = SequenceMatcher(None, a, b, autojunk=False)
        is_long = min(len(a), len(b)) >= 2 * _ANCHOR_WORDS
        is_chance = is_long and matcher.ratio() < _CHANCE_MATCH_RATIO
        for i, j, size in matcher.get_matching_blocks():
            edge_distance = min(max(i, j), max(len(a) - i - size, len(b) - j - size))
            if size > 2 or not (is_chance or (is_unbalanced and edge_distance >= _ANCHOR_WORDS)):
                matches += [(prefix + i + k, prefix + j + k) for k in range(size)]
    return matches + [(len(reference) - k, len(hypothesis) - k) for k in range(suffix, 0, -1)]


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
