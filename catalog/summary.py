"""Format an export's sizes and metrics for the terminal and the model card."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .validation_report import Metric, ValidationReport, select_worst

STAND_IN_WARNING = "STAND-IN: random weights of the real size. These files do not recognize speech."
METRIC_COLUMNS = ("Metric", "Value", "Threshold", "Result", "Worst condition")
# The metrics of validation.json that measure an export's error against its reference.
_LABELS = {
    "encoder error": "Encoder output, relative L2 error",
    "encoder deviation": "Encoder output, normalized max error",
    "logits error": "Logits, relative L2 error",
    "logits deviation": "Logits, normalized max error",
    "decoder deviation": "Decoder outputs, normalized max error",
    "attention error": "Cross-attention, total variation distance",
    "worst channel's error": "Worst output channel, relative L2 error",
    "worst token's error": "Worst token embedding, relative L2 error",
    "words differing": "Transcript, WER against PyTorch",
}
_CLIENT_CHECK = "runs in "


def build_metric_rows(report: ValidationReport) -> list[tuple[str, ...]]:
    """Return each metric once under METRIC_COLUMNS, at its worst over all files and conditions."""
    metrics = []
    for check in report.checks:
        client = check.name.removeprefix(_CLIENT_CHECK)
        client_label = f"Transcript in {client}, WER against our decoding"
        metrics += (
            replace(metric, name=_LABELS[metric.name] if client == check.name else client_label)
            for metric in check.metrics
            # With random weights, the top logits are nearly tied at every token.
            if metric.name in _LABELS and not (report.stand_in and metric.threshold is None)
        )
    return list(map(_build_row, select_worst(metrics)))


def _build_row(metric: Metric) -> tuple[str, ...]:
    result = ("none", "reported")
    if metric.threshold is not None:
        result = (_format_percent(metric.threshold), "FAILED" if metric.is_failed else "passed")
    return metric.name, _format_percent(metric.value), *result, metric.condition


def _format_percent(ratio: float) -> str:
    return f"{100 * ratio:.2g}%" if ratio < 0.1 or ratio > 1e3 else f"{ratio:.0%}"


def group_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Sum the `sizes` of the files in each .mlpackage and in the test vector directory."""
    grouped: dict[str, int] = {}
    for path, size in sizes.items():
        name = re.sub(r"(\.mlpackage|^vectors)/.*", r"\1", path)
        grouped[name] = grouped.get(name, 0) + size
    return grouped


def format_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def format_points(difference: float, interval: tuple[float, float] | None) -> str:
    """Format a `difference` of two rates and its confidence `interval` in percentage points."""
    suffix = f" ({100 * interval[0]:+.2f} to {100 * interval[1]:+.2f})" if interval else ""
    return f"{100 * difference:+.2f}{suffix}"


def build_tensor_rows(graph: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a row for each input and output of `graph`. Per-layer tensors share one row."""
    rows = (
        (
            direction.removesuffix("puts"),
            re.sub(r"(?<=[._])\d+(?=\.|$|_out)", "{i}", spec["name"]),
            spec["dtype"],
            " × ".join(str(size or "any") for size in spec["shape"]),
        )
        for direction in ("inputs", "outputs")
        for spec in graph[direction]
    )
    return list(dict.fromkeys(rows))
