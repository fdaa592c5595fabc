"""validation.json: the checks of each file, with their references, metrics and status."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..runtime.files import CONFIG_FILE, write_json
from ..upstream.provenance import hash_files
from .schema import read_versioned, to_versioned

REPORT_FILE = "validation.json"
Status = Literal["passed", "failed", "not run"]


@dataclass(frozen=True)
class Metric:
    """`phase` is the call type, such as prefill. Without `threshold` the metric cannot fail."""

    name: str
    value: float
    threshold: float | None = None
    condition: str = ""
    phase: str = ""

    @classmethod
    def from_stored(cls, key: str, value: float, threshold: float | None) -> Metric:
        name, _, qualifiers = key.partition(" (")
        condition, _, phase = qualifiers.removesuffix(")").partition(", ")
        return cls(name, value, threshold, condition, phase)

    @property
    def key(self) -> str:
        """The key in validation.json, such as "logits error (noise, first call)"."""
        qualifiers = ", ".join(filter(None, (self.condition, self.phase)))
        return f"{self.name} ({qualifiers})" if qualifiers else self.name

    @property
    def ratio(self) -> float:
        return self.value / (self.threshold or 1)

    @property
    def is_failed(self) -> bool:
        return self.threshold is not None and not self.value <= self.threshold


@dataclass(frozen=True)
class Check:
    """`files` may include directories. `figures` and `limits` are metric values and thresholds."""

    name: str
    files: list[str]
    status: Status
    reference: str = ""
    runtime: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def metrics(self) -> list[Metric]:
        return [Metric.from_stored(k, v, self.limits.get(k)) for k, v in self.figures.items()]


def select_worst(metrics: Iterable[Metric]) -> list[Metric]:
    """Return, for each name, the metric with the highest ratio of value to threshold."""
    worst: dict[str, Metric] = {}
    for metric in metrics:
        worst[metric.name] = max(worst.get(metric.name, metric), metric, key=lambda m: m.ratio)
    return list(worst.values())


def build_check(
    name: str,
    files: list[str],
    metrics: Sequence[Metric] = (),
    error: str = "",
    *,
    reference: str = "",
    runtime: str = "",
    note: str = "",
) -> Check:
    """Return a check that fails on a metric above its threshold, on NaN, or on an `error`."""
    values = {metric.key: _round_for_json(metric.value) for metric in metrics}
    thresholds = {m.key: _round_for_json(m.threshold) for m in metrics if m.threshold is not None}
    check = Check(name, files, "passed", reference, runtime, values, thresholds)
    errors = [
        f"{metric.key} is {metric.value:g}, above the threshold of {metric.threshold:g}"
        for metric in select_worst(metric for metric in check.metrics if metric.is_failed)
    ]
    note = "; ".join(filter(None, [*errors, error, note]))
    return replace(check, status="failed" if errors or error else "passed", note=note)


@dataclass
class ValidationReport:
    checks: list[Check]
    stand_in: bool = False
    files: dict[str, str] = field(default_factory=dict)

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures and any(check.status == "passed" for check in self.checks)

    def get_status(self, path: str) -> Status:
        statuses = {check.status for check in self.checks if contains_path(check.files, path)}
        return "failed" if "failed" in statuses else "passed" if "passed" in statuses else "not run"

    def record_hashes(self, directory: Path, paths: Iterable[str]) -> None:
        """Store the SHA256 of each checked file in `paths`, except the editable config.json."""
        checked = [name for check in self.checks for name in check.files if name != CONFIG_FILE]
        self.files = hash_files(directory, (path for path in paths if contains_path(checked, path)))

    def to_json(self) -> dict[str, Any]:
        return to_versioned(self, passed=self.passed)

    def write(self, directory: Path) -> None:
        write_json(directory / REPORT_FILE, self.to_json())

    @classmethod
    def read(cls, directory: Path) -> ValidationReport:
        return read_versioned(directory / REPORT_FILE, cls)


def contains_path(names: Iterable[str], path: str) -> bool:
    return any(path == name or path.startswith(name + "/") for name in names)


def _round_for_json(value: float) -> float:
    # JSON has no NaN or infinity.
    return float(f"{value:.3g}") if abs(value) < 1e30 else 1e30
