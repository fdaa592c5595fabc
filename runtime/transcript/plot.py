"""A plot of the word alignment."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..alignment.dtw import compute_published_scores, token_spans
from ..alignment.word_timestamps import Aligner
from ..audio.samples import SAMPLE_RATE
from ..decoding import Recognizer
from ..errors import MoonshineError, UsageError
from ..files import open_output
from ..text.tokens import WORD_BOUNDARY
from .results import SegmentResult

_DEFAULT_PLOT_SECONDS = 10
_MAX_PLOT_SECONDS = 30
_INCHES_PER_SECOND = 1.6
_INCHES_PER_TOKEN = 0.15
_WORD_ROWS = 3


class AlignmentPlot:
    """Collects the segment results that overlap `time_range`, and plots them."""

    def __init__(self, time_range: str | None = None) -> None:
        self._span = _parse_time_range(time_range) if time_range else None
        self._results: list[SegmentResult] = []

    def add(self, result: SegmentResult) -> None:
        if not result.chunks:
            return
        first, last = result.chunks[0]["timestamp"][0], result.chunks[-1]["timestamp"][1]
        if self._span is None:
            start = max(result.start_seconds, first - 0.5)
            self._span = (start, start + _DEFAULT_PLOT_SECONDS)
        if first < self._span[1] and last > self._span[0]:
            self._results.append(result)

    def save(self, model: Recognizer, method: str, path: Path) -> None:
        """Plot the waveform and words above the attention scores and DTW path, as PNG at `path`."""
        if self._span is None or not self._results:
            raise MoonshineError(
                f"No words were found to plot, so {path} was not drawn. "
                "Choose audio and a --plot-range with speech."
            )
        span = (self._span[0], min(self._span[1], _get_end_seconds(self._results[-1])))
        figure = Figure(layout="constrained")
        waveform, attention = figure.subplots(2, sharex=True)
        labels: list[str] = []
        for result in self._results:
            _draw_words(waveform, result, span)
            labels += _draw_attention(attention, model, result, method, span, len(labels))
        waveform.set(ylim=(-1.05, 2.1), yticks=[], ylabel="waveform")
        attention.set(xlim=span, ylim=(-0.5, max(len(labels), 1) - 0.5), xlabel="seconds")
        attention.set_ylabel(f"attention and path ({method})")
        attention.set_yticks(range(len(labels)), labels, size=8, parse_math=False)

        attention_height = max(3, _INCHES_PER_TOKEN * len(labels))
        width = max(10, _INCHES_PER_SECOND * (span[1] - span[0]))
        figure.set_size_inches(width, 3.2 + attention_height)
        if grid := waveform.get_gridspec():
            grid.set_height_ratios([2.4, attention_height])
        with warnings.catch_warnings(), open_output(path) as temp_path:
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(temp_path, dpi=100, format="png")


def _parse_time_range(text: str) -> tuple[float, float]:
    try:
        start, end = map(_parse_seconds, text.split("-"))
    except ValueError:
        raise UsageError(
            f"--plot-range {text} is not START-END. Write it as 62.5-70 or 1:02.5-1:10."
        ) from None
    if not 0 < end - start <= _MAX_PLOT_SECONDS:
        raise UsageError(
            f"--plot-range must end after its start, and within {_MAX_PLOT_SECONDS} s of it: "
            "a longer plot is illegible. Choose another range."
        )
    return start, end


def _parse_seconds(timestamp: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(timestamp.split(":"))))


def _get_end_seconds(result: SegmentResult) -> float:
    return result.start_seconds + len(result.samples) / SAMPLE_RATE


def _draw_words(axes: Axes, result: SegmentResult, span: tuple[float, float]) -> None:
    samples = result.samples
    times = result.start_seconds + np.arange(len(samples)) / SAMPLE_RATE
    axes.plot(times, samples / np.abs(samples).max(), color="0.35", lw=0.3)
    for index, chunk in enumerate(result.chunks):
        axes.axvspan(*chunk["timestamp"], color=f"C{index % 2}", alpha=0.25, lw=0)
        midpoint = sum(chunk["timestamp"]) / 2
        if span[0] <= midpoint <= span[1]:
            height = 1.1 + 0.3 * (index % _WORD_ROWS)
            axes.text(midpoint, height, chunk["text"], ha="center", size=10, parse_math=False)


def _draw_attention(
    axes: Axes,
    model: Recognizer,
    result: SegmentResult,
    method: str,
    span: tuple[float, float],
    first_row: int,
) -> list[str]:
    """Draw one row per token in `span`, and return the row labels."""
    scores, tokens, times = _compute_alignment(model, result, method)
    times = times + result.start_seconds
    visible = np.flatnonzero((times[:, 0] < span[1]) & (times[:, 1] > span[0]))
    if not len(visible):
        return []
    rows = first_row + np.arange(len(visible))
    axes.imshow(
        scores[visible],
        extent=(result.start_seconds, _get_end_seconds(result), rows[0] - 0.5, rows[-1] + 0.5),
        origin="lower",
        aspect="auto",
        cmap="Blues",
        interpolation="nearest",
    )
    axes.plot(times[visible].ravel(), rows.repeat(2), color="C3", lw=1)
    pieces = (model.tokens.piece(tokens[index]).decode(errors="replace") for index in visible)
    return [piece.replace(WORD_BOUNDARY, " ") for piece in pieces]


def _compute_alignment(
    model: Recognizer, result: SegmentResult, method: str
) -> tuple[np.ndarray, list[int], np.ndarray]:
    decoded = result.decoded
    if method == "calibrated":
        aligner = Aligner(model.tokens, decoded, result.samples, model.frame_seconds)
        tokens = [decoded.tokens[index] for index in aligner.spoken_indices]
        scores = aligner.compute_scores(model.alignment_heads)
        return scores, tokens, aligner.compute_token_times(model.alignment_heads)
    rows = np.stack(decoded.attention)
    count = len(decoded.tokens)
    spans = token_spans(rows, count, len(result.samples) / SAMPLE_RATE / rows.shape[-1], method)
    return compute_published_scores(rows, method)[:count], decoded.tokens, np.array(spans)
