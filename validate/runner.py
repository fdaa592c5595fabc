"""The check runner. Each validator supplies stages of specs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..catalog.validation_report import Check, ValidationReport, build_check
from ..runtime.errors import MoonshineError
from ..runtime.onnx_engine import import_onnxruntime


class Spec(NamedTuple):
    """A check without metrics. `find_error` reads or runs `files`, and returns "" if they pass."""

    name: str
    files: list[str]
    find_error: Callable[[], str]
    reference: str = ""


# A stage computes a check with metrics itself, and yields the finished Check.
Stage = Iterable[Spec | Check]


def make_specs(
    name: str, files: Iterable[str], find_error: Callable[[str], str], reference: str = ""
) -> list[Spec]:
    """Return one spec per file, which calls `find_error` with the file's name."""
    return [Spec(name, [file], partial(find_error, file), reference) for file in files]


def run_stages(directory: Path, stages: Iterable[Stage], runtime: str = "") -> Iterator[Check]:
    """Run each stage to completion. Later stages depend on earlier ones, so stop if one fails."""
    for stage in stages:
        has_failed = False
        for item in stage:
            check = _run_spec(directory, item, runtime) if isinstance(item, Spec) else item
            has_failed |= check.status == "failed"
            yield check
        if has_failed:
            return


def _run_spec(directory: Path, spec: Spec, runtime: str) -> Check:
    try:
        error = spec.find_error()
    except MoonshineError as exception:
        error = strip_directory(exception, directory)
    return build_check(spec.name, spec.files, (), error, runtime=runtime, reference=spec.reference)


def strip_directory(error: object, directory: Path) -> str:
    """Return the message of `error` without `directory`: a report contains no local paths."""
    return str(error).replace(f"{directory}/", "").replace(f"In {directory}, ", "")


def describe_onnxruntime() -> str:
    return f"ONNX Runtime {import_onnxruntime().__version__}"


class Validator(Protocol):
    """The checks of one target against one source."""

    def run(
        self, directory: Path, runtime_config: dict[str, Any] | None = None
    ) -> ValidationReport:
        """`runtime_config` is the record's copy, for a target whose client owns config.json."""
        ...
