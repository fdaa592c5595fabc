"""Building a streaming export, format by format. A failed format does not prevent the others."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from ...catalog.catalog import list_export_files, read_record
from ...catalog.schema import Choices, Record
from ...catalog.validation_report import Check, ValidationReport, contains_path
from ...catalog.verify import find_corruption
from ...runtime.errors import MoonshineError, get_first_line
from ...runtime.files import TOKENIZER_FILE
from ...runtime.native_output import suppress_native_output
from ...runtime.streaming.formats import Format, find_formats
from ...upstream.moonshine_graphs import UPSTREAM_DIRECTORY, copy_published_graphs
from ...upstream.tokenizer import build_tokenizer_bin
from ...validate.streaming.check import StreamingValidator
from ..job import Build, get_tool_versions
from ..mixed_precision import find_failed_metrics
from .description import describe_streaming
from .formats import Lowering, get_exporter
from .quantization import StepQuantizer
from .steps import build_steps

log = logging.getLogger(__name__)


class StreamingBuild(Build):
    def __init__(
        self, validator: StreamingValidator, formats: list[Format], with_upstream: bool
    ) -> None:
        self.validator = validator
        self.source = validator.source
        self.contract = validator.contract
        self.formats = formats
        self.with_upstream = with_upstream
        self.steps = build_steps(self.source, self.contract)
        if validator.int8:
            self.quantizer = StepQuantizer(self.source, self.contract, self.steps)
        # The reason each format was skipped, and the directory with its previous, intact files.
        self.skipped: dict[Format, str] = {}
        self._previous: dict[Format, Path] = {}
        self._is_written = False

    def describe_skipped(self) -> str:
        return " ".join(f"{fmt.name} failed: {reason}." for fmt, reason in self.skipped.items())

    def prepare(self, directory: Path, record: Record, previous: Path | None) -> Record:
        (directory / TOKENIZER_FILE).write_bytes(build_tokenizer_bin(self.source.pieces))
        old = read_record(previous) if previous else None
        if previous:
            self._copy_unbuilt_files(previous, directory)
        if self.with_upstream:
            copy_published_graphs(self.source.variant, directory / UPSTREAM_DIRECTORY)
        if self.quantizer:
            # An export has one precision map, so new formats reuse that of the copied ones.
            old_choices = (
                old.choices if old and find_formats(directory, self.contract) else Choices()
            )
            config = self.quantizer.configure(record.choices.precisions or old_choices.precisions)
            record = record.with_choices(precisions=config.precisions)
        packages = [package for fmt in self.formats for package in fmt.packages]
        tools = (old.tools if old else {}) | record.tools | get_tool_versions(packages)
        return replace(record, tools=tools)

    def write_models(self, directory: Path, record: Record) -> Record:
        """After a float fallback, also rewrite the formats copied from the previous export."""
        config = self.quantizer and self.quantizer.configure(record.choices.precisions)
        for fmt in find_formats(directory, self.contract) if self._is_written else self.formats:
            log.info("Building %s", fmt.name)
            try:
                with suppress_native_output():
                    get_exporter(fmt)(Lowering(directory, fmt, self.contract, self.steps, config))
            except OSError:
                raise
            except Exception as error:  # the converters raise arbitrary exception types
                self._skip_format(directory, fmt, f"its converter raised {get_first_line(error)}")
        self._is_written = True
        if set(self.formats) <= self.skipped.keys():
            hint = "Set MOONSHINE_EXPORT_DEBUG=1 to see the converter's output."
            raise MoonshineError(f"{self.describe_skipped()} {hint}")
        return record

    def describe(self, directory: Path, record: Record) -> Record:
        return describe_streaming(directory, self.source, self.contract, record)

    def drop_failed(self, directory: Path, report: ValidationReport, can_search: bool) -> bool:
        formats = find_formats(directory, self.contract)
        failed = {fmt: checks for fmt in formats if (checks := self._get_failures(fmt, report))}
        # First drop the formats that no float fallback can fix, so the search can run for the rest.
        unfixable = [fmt for fmt, checks in failed.items() if not find_failed_metrics(checks)]
        dropped = (unfixable if can_search else []) or list(failed)
        if not dropped or set(self.formats) <= {*dropped, *self.skipped}:
            return False
        for fmt in dropped:
            self._skip_format(directory, fmt, f"{failed[fmt][0].name}: {failed[fmt][0].note}")
        return True

    def _get_failures(self, fmt: Format, report: ValidationReport) -> list[Check]:
        files = set(fmt.list_files(self.contract))
        return [check for check in report.failures if files.intersection(check.files)]

    def _skip_format(self, directory: Path, fmt: Format, reason: str) -> None:
        """Remove a format's files, and restore the previous export's for the next validation."""
        self.skipped.setdefault(fmt, reason)
        for path in (directory / name for name in fmt.list_files(self.contract)):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            if path.parent.is_dir() and not any(path.parent.iterdir()):
                path.parent.rmdir()
        self._restore_format(fmt, directory)

    def _copy_unbuilt_files(self, previous: Path, directory: Path) -> None:
        """Copy the intact files of the `previous` export that this run does not build."""
        corrupt = [problem.path for problem in find_corruption(previous)]
        for fmt in find_formats(previous, self.contract):
            if not any(contains_path(fmt.list_files(self.contract), path) for path in corrupt):
                self._previous[fmt] = previous
            if fmt not in self.formats:
                self._restore_format(fmt, directory)
        _copy_listed_files(previous, directory, [UPSTREAM_DIRECTORY])

    def _restore_format(self, fmt: Format, directory: Path) -> None:
        if previous := self._previous.pop(fmt, None):
            _copy_listed_files(previous, directory, fmt.list_files(self.contract))


def _copy_listed_files(source: Path, destination: Path, names: list[str]) -> None:
    """Copy the files under `names` that the catalog lists, and no untracked ones."""
    for path in (path for path in list_export_files(source) if contains_path(names, path)):
        (destination / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, destination / path)
