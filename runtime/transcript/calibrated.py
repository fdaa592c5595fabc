"""The default method: normalize loudness, detect repetition, and bisect segments that fail."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from ..alignment.word_timestamps import Aligner
from ..audio.samples import SAMPLE_RATE
from ..audio.segments import Segment, bisect_segment, normalize_loudness
from ..audio.vad import HOP
from ..decoding import (
    Decoded,
    DecodeRequest,
    Recognizer,
    RepetitionDetector,
    count_repeated_tail,
    find_attended_frame,
)
from ..text.tokens import WORD_BOUNDARY, Tokens, compute_max_new_tokens
from ..text.words import Word, is_spoken, make_chunk, strip_to_alphanumeric
from .options import TranscriptionOptions
from .results import SegmentResult

# A gap between tokens with more 10 ms frames of speech than this means that speech was skipped.
_MAX_SKIPPED_FRAMES = 170
_MAX_FRAMES_PER_TOKEN = 80
_MAX_RETRY_DEPTH = 3
# A retry replaces the first result only if it has over this many more tokens.
_RETRY_TOKEN_MARGIN = 3
# The minimum sum of top-1 probabilities for a sparse result not to count as a hallucination.
_MIN_PROBABILITY_SUM = 2.5
# The exponent of adjacent words' confidences. Recognition errors often shift word boundaries.
_NEIGHBOR_EXPONENT = 0.15


def transcribe_segments(
    model: Recognizer, segments: Sequence[Segment], options: TranscriptionOptions, depth: int = 0
) -> list[list[SegmentResult]]:
    """Return the results of each of `segments`. Decoding is batched and batch-invariant."""
    detectors = [RepetitionDetector(model.alignment_heads, model.frame_seconds) for _ in segments]
    requests = [
        _build_request(model, segment, options, detector)
        for segment, detector in zip(segments, detectors, strict=True)
    ]
    attempts = zip(segments, requests, model.decode_batch(requests), detectors, strict=True)
    return [
        _align_or_retry(model, segment, options, depth, detector, request, decoded)
        for segment, request, decoded, detector in attempts
    ]


def _align_or_retry(
    model: Recognizer,
    segment: Segment,
    options: TranscriptionOptions,
    depth: int,
    detector: RepetitionDetector,
    request: DecodeRequest,
    decoded: Decoded,
) -> list[SegmentResult]:
    """Align `decoded` or, if it misses speech or EOS, retry on shorter parts of `segment`."""
    decoded, next_word = _trim_right_context(model, segment, request, decoded)
    samples = normalize_loudness(segment.samples)
    # The model often emits no tokens for a short phrase that follows silence.
    if (
        not decoded.tokens
        and segment.count_phrases()
        and len((trimmed := segment.trim_silence()).samples) < len(samples)
    ):
        return transcribe_segments(model, [trimmed], options, depth)[0]
    if not decoded.reached_eos or (
        depth < _MAX_RETRY_DEPTH and _has_skipped_speech(model, decoded, segment)
    ):
        parts = [part for part in bisect_segment(segment) if part.has_speech()]
        retried = list(chain(*transcribe_segments(model, parts, options, depth + 1)))
        if not decoded.tokens:
            retried = _drop_hallucinations(retried, segment)
        token_count = sum(len(result.decoded.tokens) for result in retried)
        margin = _RETRY_TOKEN_MARGIN if decoded.tokens else 0
        if parts and (token_count > len(decoded.tokens) + margin or not decoded.reached_eos):
            return retried
    if not decoded.reached_eos:
        periods = range(1, len(decoded.tokens) // 3 + 1)
        length = len(decoded.tokens) - count_repeated_tail(decoded.tokens, 3, periods)
        decoded = decoded.truncate(detector.repetition_start or length, reached_eos=False)
    result = build_segment_result(model, decoded, samples, segment.start_seconds)
    if not result.text and segment.count_phrases():
        result = _mark_untranscribed(result)
    return [replace(result, next_word=next_word)]


def _drop_hallucinations(parts: list[SegmentResult], whole: Segment) -> list[SegmentResult]:
    """Drop the hallucinations that repeated retries on fragments of music produce.

    `parts` are the retries of `whole`, which decoded to no tokens. They must have enough words for
    its speech duration, or else each must have a high confidence.
    """
    word_count = sum(len(part.text.split()) for part in parts)
    if word_count >= whole.vad.speech.sum() / _MAX_FRAMES_PER_TOKEN:
        return parts

    def is_suspect(part: SegmentResult) -> bool:
        total = sum(max(top_k.values()) for top_k in part.decoded.top_probabilities)
        # A repetition loop has high probabilities regardless of its content.
        return bool(part.text) and (total < _MIN_PROBABILITY_SUM or not part.decoded.reached_eos)

    return [_mark_untranscribed(part) if is_suspect(part) else part for part in parts]


def _mark_untranscribed(result: SegmentResult) -> SegmentResult:
    start = result.start_seconds
    span = (round(start, 2), round(start + len(result.samples) / SAMPLE_RATE, 2))
    return SegmentResult(start, result.samples, Decoded(), "", [], untranscribed=span)


def _build_request(
    model: Recognizer, segment: Segment, options: TranscriptionOptions, detector: RepetitionDetector
) -> DecodeRequest:
    """Include right context past the cut, since the model ends any input with a period."""
    # Only alignment heads identify reliably which words lie past the cut.
    context = segment.right_context if model.alignment_heads.heads else None
    samples = segment.samples if context is None else np.append(segment.samples, context)
    seconds = len(samples) / SAMPLE_RATE
    max_new_tokens = compute_max_new_tokens(seconds, options.get_token_rate(model))
    return DecodeRequest(normalize_loudness(samples), max_new_tokens, detector)


def _trim_right_context(
    model: Recognizer, segment: Segment, request: DecodeRequest, decoded: Decoded
) -> tuple[Decoded, str]:
    """Return the tokens within `segment`, and the first word decoded from its right context."""
    if len(request.samples) == len(segment.samples):
        return decoded, ""
    aligner = Aligner(model.tokens, decoded, request.samples, model.frame_seconds)
    midpoints = aligner.compute_word_times(model.alignment_heads).mean(axis=1)
    beyond = [w for w, time in zip(aligner.words, midpoints, strict=True) if time > segment.seconds]
    if not beyond:
        return decoded, ""
    return decoded.truncate(int(beyond[0].start), reached_eos=True), beyond[0].text


def build_segment_result(
    model: Recognizer, decoded: Decoded, samples: np.ndarray, start: float
) -> SegmentResult:
    """Compute word timestamps or, if `model` has no attention output, one chunk for the segment."""
    text = model.tokens.text(decoded.tokens)
    if not is_spoken(text):
        text = ""
        chunks = []
    elif model.has_attention:
        aligner = Aligner(model.tokens, decoded, samples, model.frame_seconds)
        chunks = aligner.build_chunks(model.alignment_heads, start)
        confidences = compute_word_confidences(model.tokens, decoded, aligner.words)
        for chunk, confidence in zip(chunks, confidences, strict=True):
            chunk["confidence"] = confidence
    else:
        chunks = [make_chunk(text, start, start + len(samples) // HOP * HOP / SAMPLE_RATE)]
    return SegmentResult(start, samples, decoded, text, chunks)


def _has_skipped_speech(model: Recognizer, decoded: Decoded, segment: Segment) -> bool:
    cumulative_speech = np.append(0, np.cumsum(segment.vad.speech))
    spoken_count = sum(is_spoken(model.tokens.text([token]) or "a") for token in decoded.tokens)
    if spoken_count < max(cumulative_speech[-1] / _MAX_FRAMES_PER_TOKEN, segment.count_phrases()):
        return True
    # Only alignment heads locate a token reliably.
    if not model.alignment_heads.heads:
        return False
    rows = decoded.attention[: len(decoded.tokens)]
    scale = model.frame_seconds * SAMPLE_RATE / HOP
    frames = sorted(int(find_attended_frame(row, model.alignment_heads) * scale) for row in rows)
    gaps = np.diff(cumulative_speech.take([0, *frames, len(cumulative_speech)], mode="clip"))
    return gaps.max() > _MAX_SKIPPED_FRAMES


def compute_word_confidences(
    tokenizer: Tokens, decoded: Decoded, words: Sequence[Word]
) -> list[float]:
    if not words:
        return []
    confidences = [
        _compute_token_confidence(tokenizer, token, top_k)
        for token, top_k in zip(decoded.tokens, decoded.top_probabilities, strict=True)
    ]
    products = np.array([math.prod(confidences[int(w.start) : math.ceil(w.end)]) for w in words])
    padded = np.pad(products, 1, mode="edge")
    return (products * (padded[:-2] * padded[2:]) ** _NEIGHBOR_EXPONENT).round(3).tolist()


def _compute_token_confidence(tokenizer: Tokens, token: int, top_k: dict[int, float]) -> float:
    """Return the probability of `token` in `top_k`, ignoring case and punctuation."""
    keys = {token_id: _normalize_piece(tokenizer.piece(token_id)) for token_id in {token, *top_k}}
    if keys[token] is None:
        return 1.0
    matching = sum(p for candidate, p in top_k.items() if keys[candidate] == keys[token])
    unspoken = sum(p for candidate, p in top_k.items() if keys[candidate] is None)
    return min(matching / max(1 - unspoken, 1e-6), 1.0)


@cache
def _normalize_piece(piece: bytes) -> tuple[bool, str | bytes] | None:
    """Return whether `piece` starts a word, and its alphanumerics, or None if it is not spoken."""
    text = piece.decode(errors="replace")
    if not is_spoken(text):
        return None
    return text.startswith(WORD_BOUNDARY), strip_to_alphanumeric(text) or piece
