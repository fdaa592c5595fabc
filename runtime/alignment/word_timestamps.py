"""Word timestamps from the alignment heads, on 10 ms frames, with explicit pause states."""

import numpy as np

from ..audio.samples import SAMPLE_RATE
from ..audio.vad import HOP, compute_moving_average, compute_voice_levels
from ..decoding import AlignmentHeads, Decoded
from ..text.tokens import Tokens
from ..text.words import Chunk, attach_punctuation, is_spoken, make_chunk, split_words

_HOP_SECONDS = HOP / SAMPLE_RATE
# A frame whose attention norm over all tokens is below this favors no token.
_ATTENTION_NORM_EPSILON = 0.03
# The pause score is 0 at this many dB below the speech level, and maximal at twice as many.
_PAUSE_DB = 21.0
_PAUSE_SCORE = 0.7
_PAUSE_ENTRY_COST = 1.0
_DIP_SCORE_PER_DB = 0.03
_MIN_TOKEN_FRAMES = 2
# Extends each word's end, because its last phoneme decays into the following pause.
_WORD_RELEASE_FRAMES = 4


class Aligner:
    """Aligns one decoded segment, precomputing what is independent of the alignment heads."""

    def __init__(
        self, vocabulary: Tokens, decoded: Decoded, samples: np.ndarray, frame_seconds: float
    ) -> None:
        self.words = attach_punctuation(split_words(vocabulary, decoded.tokens, per_character=True))
        self.frame_seconds = frame_seconds
        self.level = compute_voice_levels(samples)
        pieces = (vocabulary.piece(token).decode(errors="replace") for token in decoded.tokens)
        # Punctuation is not spoken, so its attention has no timing information.
        self.spoken_indices = [index for index, piece in enumerate(pieces) if is_spoken(piece)]
        self.attention = [decoded.attention[index] for index in self.spoken_indices]
        # Convert each word's start from a token index to an index into `self.spoken`.
        positions = np.arange(len(decoded.tokens) + 1)
        spoken_counts = np.searchsorted(self.spoken_indices, positions)
        self.word_starts = np.interp([word.start for word in self.words], positions, spoken_counts)
        if self.words:
            self.pause_scores, self.start_scores = _compute_acoustic_scores(self.level)

    def compute_scores(self, alignment_heads: AlignmentHeads) -> np.ndarray:
        """Return alignment scores in [0, 1], as [spoken tokens, 10 ms frames]."""
        attention = np.stack([alignment_heads.pool(row) for row in self.attention])
        times = (np.arange(len(self.level)) + 0.5) * _HOP_SECONDS + alignment_heads.offset
        positions = np.clip(times / self.frame_seconds - 0.5, 0, attention.shape[1] - 1)
        left = positions.astype(int)
        right = np.minimum(left + 1, attention.shape[1] - 1)
        fraction = positions - left
        attention = attention[:, left] * (1 - fraction) + attention[:, right] * fraction
        return attention / (np.linalg.norm(attention, axis=0) + _ATTENTION_NORM_EPSILON)

    def build_chunks(self, alignment_heads: AlignmentHeads, start: float = 0.0) -> list[Chunk]:
        """Return ordered words of nonzero duration in the segment, offset by `start` seconds."""
        times = self.compute_word_times(alignment_heads) + start
        return [make_chunk(word.text, *span) for word, span in zip(self.words, times, strict=True)]

    def compute_word_times(self, alignment_heads: AlignmentHeads) -> np.ndarray:
        """Return each word's start and end in seconds, as [words, 2]."""
        if not self.words:
            return np.zeros((0, 2))
        first, last = self.compute_token_times(alignment_heads).T / _HOP_SECONDS
        ends = np.append(self.word_starts[1:], len(self.attention))
        first_token = self.word_starts.astype(int)
        last_token = np.ceil(ends).astype(int) - 1
        duration = last - first
        start = first[first_token] + duration[first_token] * (self.word_starts - first_token)
        end = first[last_token] + duration[last_token] * (ends - last_token)
        end = np.minimum(end + _WORD_RELEASE_FRAMES, np.append(start[1:], len(self.level)))
        return np.stack([start, end], axis=1) * _HOP_SECONDS

    def compute_token_times(self, alignment_heads: AlignmentHeads) -> np.ndarray:
        """Return each spoken token's start and end in seconds, as [tokens, 2]."""
        if len(self.attention) <= len(self.level):
            path = self._find_viterbi_path(self.compute_scores(alignment_heads))
            return np.stack(path, axis=1) * _HOP_SECONDS
        edges = np.linspace(0, len(self.level) * _HOP_SECONDS, len(self.attention) + 1)
        return np.stack([edges[:-1], edges[1:]], axis=1)

    def _find_viterbi_path(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Assign each frame to a token or an inter-word pause, maximizing the total score."""
        token_count, frame_count = scores.shape
        min_frames = min(_MIN_TOKEN_FRAMES, frame_count // token_count)
        frames = np.arange(frame_count + 1)
        word_starts = set(self.word_starts.tolist())
        token_totals = np.pad(np.cumsum(scores, axis=1), [(0, 0), (1, 0)])
        pause_totals = np.append(0, np.cumsum(self.pause_scores))

        def extend_state(best: np.ndarray, cumulative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return, per end frame, the best total score and the start frame of a state."""
            entry_scores = best - cumulative
            best_entry = np.maximum.accumulate(entry_scores)
            starts = np.maximum.accumulate(np.where(entry_scores == best_entry, frames, 0))
            return best_entry + cumulative, starts

        best = pause_totals
        backpointers = []
        for token in range(token_count):
            pause_starts = frames
            if token in word_starts:
                if token:
                    with_pause, starts = extend_state(best - _PAUSE_ENTRY_COST, pause_totals)
                    pause_starts = np.where(with_pause > best, starts, frames)
                    best = np.maximum(with_pause, best)
                best = best + self.start_scores
            total, starts = extend_state(best, token_totals[token])
            gain = token_totals[token, min_frames:] - token_totals[token, :-min_frames]
            best = np.concatenate([np.full(min_frames, -np.inf), total[:-min_frames] + gain])
            backpointers.append((starts, pause_starts))

        first, last = np.zeros(token_count), np.zeros(token_count)
        frame = int(np.argmax(best - pause_totals))
        for token, (starts, pause_starts) in reversed(list(enumerate(backpointers))):
            last[token], frame = frame, starts[frame - min_frames]
            first[token], frame = frame, pause_starts[frame]
        return first, last


def _compute_acoustic_scores(level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return per-frame scores for a pause, and for the energy dip before a word."""
    floor, speech = np.percentile(level, [8, 95])
    # Noise makes pauses shallower, so `onset_db` and `ramp_db` follow the noise floor.
    onset_db = np.clip(speech - floor - 2, 6, _PAUSE_DB)
    ramp_db = np.clip(speech - floor - onset_db, 2, _PAUSE_DB)
    pause = _PAUSE_SCORE * np.clip((speech - level - onset_db) / ramp_db, -1, 1)
    clamped = np.maximum(level, speech - 3 * _PAUSE_DB)
    dip = compute_moving_average(clamped, 11) - compute_moving_average(clamped, 3)
    return pause, np.append(_DIP_SCORE_PER_DB * dip, 0)
