"""Selecting the alignment heads and their time offset on speech with word timestamps."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..catalog.schema import SYNTHETIC_SPEECH, USER_SPEECH, Alignment, Record
from ..runtime.alignment.word_timestamps import Aligner
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.audio.segments import find_speech_segments, normalize_loudness
from ..runtime.decoding import AlignmentHeads, Recognizer, RepetitionDetector
from ..runtime.text.tokens import compute_max_new_tokens
from ..runtime.transcript.options import TranscriptionOptions
from ..validate.clients.sdk_alignment import SdkAligner
from ..validate.clips import load_bundled_clips
from ..validate.scoring import match_words

log = logging.getLogger(__name__)

MAX_SEGMENTS = 60
# espeak-ng's word timestamps are this much earlier than a forced aligner's.
_TTS_OFFSET_SECONDS = 0.01
_HELD_OUT_STRIDE = 3
_MIN_WORDS = 12
_MAX_ERROR_SECONDS = 0.15
_SHORTLIST_SIZE = 24
_RANKING_SEGMENTS = 12
_MAX_HEADS = 10
# Fewer heads fit the training clips as well, but generalize worse to other voices.
_MIN_HEADS = 8

AlignerClass = type[Aligner] | type[SdkAligner]


@dataclass(frozen=True)
class _Example:
    aligner: Aligner | SdkAligner
    word_indices: list[int]
    expected_times: np.ndarray


def ensure_alignment(record: Record, open_model: Callable[[], Recognizer]) -> Record:
    """Select the alignment heads, unless the record has them."""
    if record.choices.alignment:
        return record
    log.info("Selecting the alignment heads of %s", record.directory_name)
    return record.with_choices(select_alignment_heads(open_model()))


def ensure_sdk_alignment(record: Record, model: Recognizer) -> Record:
    """Also select the heads whose attention the decoder returns to Moonshine's SDK."""
    record = ensure_alignment(record, lambda: model)
    if record.choices.client_alignment:
        return record
    model.alignment_heads = to_alignment_heads(record.choices.alignment)
    selected = select_alignment_heads(model, aligner_class=SdkAligner)
    # The SDK does not split Chinese or Japanese into words, so it has no error to measure.
    alignment = selected if selected.held_out_error_ms else record.choices.alignment
    return replace(record, choices=replace(record.choices, client_alignment=alignment))


def to_alignment_heads(alignment: Alignment | None) -> AlignmentHeads:
    if not alignment:
        return AlignmentHeads()
    return AlignmentHeads(alignment.heads, alignment.offset_seconds)


def select_alignment_heads(
    model: Recognizer, clips: Sequence[Clip] = (), aligner_class: AlignerClass = Aligner
) -> Alignment:
    """Return the alignment with the lowest word timestamp error on held-out segments.

    `clips` defaults to the bundled synthetic clips in the model's language. `aligner_class` is the
    aligner that will use the heads.
    """
    origin = USER_SPEECH if clips else SYNTHETIC_SPEECH
    delay = 0 if clips else _TTS_OFFSET_SECONDS
    clips = clips or load_bundled_clips(model.language)
    examples = _build_examples(model, clips, delay, aligner_class)
    held_out = examples[_HELD_OUT_STRIDE - 1 :: _HELD_OUT_STRIDE]
    training = [example for example in examples if not any(example is e for e in held_out)]
    word_counts = [sum(len(e.word_indices) for e in split) for split in (held_out, training)]
    if min(word_counts) < _MIN_WORDS:
        return Alignment(calibrated_on=origin, note="too few reference words were recognized")

    selected = _search_heads(training)
    previous = model.alignment_heads
    candidates = {"all heads": AlignmentHeads(), "chosen": selected, "previous": previous}
    errors = {name: _compute_mean_error(held_out, heads) for name, heads in candidates.items()}
    best = candidates[min(errors, key=lambda name: errors[name])]
    if min(errors.values()) > _MAX_ERROR_SECONDS:
        return Alignment(calibrated_on=origin, note="the word timestamp error is too high")
    if not previous.heads:
        del errors["previous"]
    milliseconds = {name: round(1000 * error, 1) for name, error in errors.items()}
    return Alignment(best.heads, best.offset, origin, held_out_error_ms=milliseconds)


def _build_examples(
    model: Recognizer, clips: Sequence[Clip], delay: float, aligner_class: AlignerClass
) -> list[_Example]:
    examples = []
    options = TranscriptionOptions()
    for clip in (clip for clip in clips if clip.words):
        for segment in find_speech_segments([clip.samples], options.get_max_seconds(model)):
            samples = normalize_loudness(segment.samples)
            start = segment.start / SAMPLE_RATE
            max_new_tokens = compute_max_new_tokens(segment.seconds, options.get_token_rate(model))
            detector = RepetitionDetector(AlignmentHeads(), model.frame_seconds)
            decoded = model.decode(samples, max_new_tokens, detector)
            aligner = aligner_class(model.tokens, decoded, samples, model.frame_seconds)
            end = start + segment.seconds
            words = [word for word in clip.words if start <= (word.start + word.end) / 2 < end]
            pairs = match_words([w.text for w in words], [w.text for w in aligner.words])
            if pairs and decoded.reached_eos:
                times = np.array([(words[i].start, words[i].end) for i, _ in pairs]) + delay - start
                examples.append(_Example(aligner, [j for _, j in pairs], times))
            if len(examples) == MAX_SEGMENTS:
                return examples
    return examples


def _search_heads(examples: list[_Example]) -> AlignmentHeads:
    """Rank the heads individually, then add them greedily: early and late biases cancel out."""

    def measure_error(heads: tuple[int, ...], offset: float, count: int) -> tuple[float, float]:
        """Return the median error on `count` examples, and the mean absolute deviation from it."""
        errors = _compute_errors(examples[:count], AlignmentHeads(heads, offset))
        bias = float(np.median(errors))
        return bias, float(np.abs(errors - bias).mean())

    def fit_offset(heads: tuple[int, ...]) -> tuple[float, tuple[int, ...], float]:
        offset = float(np.mean([per_head[head][0] for head in heads]))
        bias, deviation = measure_error(heads, offset, len(examples))
        return deviation, heads, round(float(np.clip(offset + bias, -1, 1)), 3)

    head_count = len(examples[0].aligner.attention[0])
    per_head = [measure_error((head,), 0, _RANKING_SEGMENTS) for head in range(head_count)]
    shortlist = sorted(range(head_count), key=lambda head: per_head[head][1])[:_SHORTLIST_SIZE]
    candidates = []
    heads = ()
    for _ in range(min(_MAX_HEADS, head_count)):
        best = min(fit_offset((*heads, head)) for head in shortlist if head not in heads)
        candidates.append(best)
        heads = best[1]
    _, heads, offset = min(candidates[_MIN_HEADS - 1 :] or candidates)
    return AlignmentHeads(tuple(sorted(heads)), offset)


def _compute_errors(examples: Sequence[_Example], heads: AlignmentHeads) -> np.ndarray:
    return np.concatenate(
        [e.aligner.compute_word_times(heads)[e.word_indices] - e.expected_times for e in examples]
    )


def _compute_mean_error(examples: Sequence[_Example], heads: AlignmentHeads) -> float:
    return float(np.abs(_compute_errors(examples, heads)).mean())
