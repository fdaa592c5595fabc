"""An export's options and outcome, and the records that complete its directory."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..catalog.card import CardSubject, generate_card
from ..catalog.card_parts import Card
from ..catalog.catalog import ROOT, get_file_sizes, list_export_files
from ..catalog.identity import Overrides
from ..catalog.schema import Record
from ..catalog.validation_report import ValidationReport
from ..catalog.verify import write_catalog
from ..runtime.files import (
    CONFIG_FILE,
    AnyPath,
    round_trip_json,
    to_paths,
    write_atomically,
    write_json,
)
from ..upstream.metadata import CARD_FILE


@dataclass(init=False)
class ExportOptions:
    """The options of both attention and streaming exports. Any path may be a string.

    `checkpoint` is a directory or OWNER/NAME[@REVISION]. `audio` is validation speech: files,
    directories or manifests. `choices` is the catalog of an earlier build whose choices to reuse.
    `name`, `language`, `license`, `license_id` and `base_model` override the checkpoint's metadata.
    """

    checkpoint: str | None
    out: Path
    audio: list[Path]
    license: Path | None
    force: bool
    choices: Path | None
    name: str | None
    language: str | None
    license_id: str | None
    base_model: str | None

    def __init__(
        self,
        checkpoint: AnyPath | None = None,
        out: AnyPath = "out",
        audio: AnyPath | Iterable[AnyPath] = (),
        license: AnyPath | None = None,
        force: bool = False,
        choices: AnyPath | None = None,
        name: str | None = None,
        language: str | None = None,
        license_id: str | None = None,
        base_model: str | None = None,
    ) -> None:
        self.checkpoint = None if checkpoint is None else os.fspath(checkpoint)
        self.out = Path(out).expanduser()
        self.audio = to_paths(audio)
        self.license = None if license is None else Path(license).expanduser()
        self.force = force
        self.choices = None if choices is None else Path(choices).expanduser()
        self.name = name
        self.language = language
        self.license_id = license_id
        self.base_model = base_model

    def build_overrides(self) -> Overrides:
        return Overrides(self.name, self.language, self.license_id, self.license, self.base_model)


@dataclass(frozen=True)
class Outcome:
    """The result of one export or check. A failed export leaves `folder` unchanged."""

    folder: Path
    verdict: ValidationReport | None = None
    sizes: dict[str, int] | None = None
    error: str = ""

    @property
    def passed(self) -> bool:
        return not self.error and self.verdict is not None and self.verdict.passed


def store_runtime_config(directory: Path, record: Record, runtime_config: dict[str, Any]) -> Record:
    if record.options.target.owns_config:
        return replace(record, facts=round_trip_json(runtime_config))
    write_json(directory / CONFIG_FILE, runtime_config)
    return record


def write_records(directory: Path, record: Record, report: ValidationReport) -> None:
    """Write validation.json, the generated part of the model card and, last, the catalog."""
    report.record_hashes(directory, list_export_files(directory))
    report.write(directory)
    old_card = Card.read(directory / CARD_FILE)
    subject = CardSubject.from_directory(directory, record, get_file_sizes(directory), old_card)
    card = replace(generate_card({ROOT: subject}), user_text=old_card.user_text)
    write_atomically(directory / CARD_FILE, card.render())
    write_catalog(directory, record)
