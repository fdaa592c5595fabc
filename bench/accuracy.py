"""Error rates and word timestamp errors on clips with reference transcripts."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.decoding import Recognizer
from ..runtime.text.tokens import compute_max_new_tokens
from ..runtime.text.words import Chunk, Transcript
from ..runtime.transcript import transcribe_long
from ..runtime.transcript.options import METHODS
from ..validate.scoring import compute_boundary_errors, compute_error_rate, get_error_unit
from .timing import Cell, Table

_SEGMENT_SAMPLES = 8 * SAMPLE_RATE
_MIN_TAIL_SAMPLES = SAMPLE_RATE


def get_rate_name(language: str) -> str:
    return "CER %" if get_error_unit(language) == "character" else "WER %"


def compute_absolute_errors(clips: Sequence[Clip], chunks: Iterable[list[Chunk]]) -> np.ndarray:
    """Return the absolute word boundary errors in seconds. `chunks` has one list per clip."""
    pairs = zip(clips, chunks, strict=True)
    return np.abs(np.concatenate([compute_boundary_errors(c.words, words) for c, words in pairs]))


def compute_percent_within_50_ms(errors: np.ndarray) -> int:
    """Timestamps are rounded to 1 ms, so the threshold has a 0.5 ms tolerance for float error."""
    return round(100 * float((errors <= 0.0505).mean()))


def measure_accuracy(models: dict[str, Recognizer], clips: Sequence[Clip]) -> list[Table]:
    text_rows = []
    timestamp_rows = []
    language = next(iter(models.values())).language
    text_indices = [index for index, clip in enumerate(clips) if clip.text is not None]
    references = [clips[index].text or "" for index in text_indices]
    for name, model in models.items():
        methods = METHODS if model.has_attention else METHODS[:1]
        if not text_indices and not any(clip.words for clip in clips):
            break
        results = {
            m: [transcribe_long(model, clip.samples, method=m) for clip in clips] for m in methods
        }
        texts = {f"--method {m}": [result["text"] for result in results[m]] for m in methods[:2]}
        texts["8 s segments, no guard"] = [_transcribe_segments(model, c.samples) for c in clips]
        for decoding, hypotheses in texts.items() if text_indices else ():
            rate = compute_error_rate(references, [hypotheses[i] for i in text_indices], language)
            text_rows.append((name, decoding, round(100 * rate, 2)))
        if model.has_attention:
            timestamp_rows += _build_timestamp_rows(name, clips, results)
    tables = [
        Table("Transcripts", ("Model", "Decoding", get_rate_name(language)), text_rows),
        Table(
            "Word starts and ends",
            ("Model", "Method", "Words", "Mean error, ms", "Within 50 ms, %", "x whisper"),
            timestamp_rows,
        ),
    ]
    return [table for table in tables if table.rows]


def _build_timestamp_rows(
    name: str, clips: Sequence[Clip], results: dict[str, list[Transcript]]
) -> list[tuple]:
    errors = {
        method: compute_absolute_errors(clips, (transcript["chunks"] for transcript in transcripts))
        for method, transcripts in results.items()
    }
    if not all(map(len, errors.values())):
        return []
    return [
        (
            name,
            method,
            len(e),
            round(1000 * e.mean(), 1),
            compute_percent_within_50_ms(e),
            round(e.mean() / errors["whisper"].mean(), 2),
        )
        for method, e in errors.items()
    ]


def _transcribe_segments(model: Recognizer, samples: np.ndarray) -> str:
    """Follow the published protocol: 8 s segments, the last one including a tail under 1 s."""
    cuts = range(_SEGMENT_SAMPLES, len(samples) - _MIN_TAIL_SAMPLES + 1, _SEGMENT_SAMPLES)
    decoded = (
        model.decode(segment, compute_max_new_tokens(len(segment) / SAMPLE_RATE, model.token_rate))
        for segment in np.split(samples, cuts)
    )
    return " ".join(model.tokens.text(result.tokens) for result in decoded)


def compute_error_percent(
    references: Sequence[str | None], texts: list[str], language: str
) -> Cell:
    """Return the error rate in percent, or "" unless each of `texts` has a reference."""
    if len(present := [text for text in references if text is not None]) < len(texts):
        return ""
    return round(100 * compute_error_rate(present, texts, language), 2)
