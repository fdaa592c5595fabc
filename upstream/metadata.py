"""Read a checkpoint's metadata from its model card and license files."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runtime.errors import MoonshineError, get_first_line
from ..runtime.files import read_json, read_limited, read_text
from .download import Snapshot, is_cached_repository, parse_repository
from .provenance import hash_file
from .variants import find_published_variant

CARD_FILE = "README.md"
# moonshine-voice's trainer writes no card, and names the base model here.
_SUMMARY = "summary.json"
METADATA_PATTERNS = (CARD_FILE, _SUMMARY, "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "COPYING*", "NOTICE*")
_LICENSE_NAME = re.compile(r"(licen[cs]e|copying)([-_.].*)?", re.IGNORECASE)
_NOTICE_NAME = re.compile(r"notice(\..*)?", re.IGNORECASE)
MAX_TEXT_BYTES = 1 << 20
# In a card from `recover`, this key has a copy of the generated fields and the weights' hashes.
RECOVERED_KEY = "moonshine_export"
RECOVERED_SENTENCE = "moonshine-export wrote this folder for transformers"


@dataclass(frozen=True)
class CheckpointMetadata:
    """`languages` and `licenses` are verbatim from the card. `license_files` is keyed by name.

    `base_languages` are those of the recovered model that this one was fine-tuned from.
    """

    languages: list[str] = field(default_factory=list)
    licenses: list[str] = field(default_factory=list)
    base_model: str | None = None
    license_files: dict[str, bytes] = field(default_factory=dict)
    notices: list[bytes] = field(default_factory=list)
    base_languages: list[str] = field(default_factory=list)


def read_metadata(snapshot: Snapshot) -> CheckpointMetadata:
    directories = filter(None, (snapshot.parent_directory, snapshot.directory))
    files = {p.name: p for d in directories for p in sorted(d.iterdir()) if p.is_file()}
    card_path = next((p for n, p in files.items() if n.lower() == CARD_FILE.lower()), None)
    card = _read_card_fields(card_path) if card_path else {}

    def read_matching_files(pattern: re.Pattern[str]) -> dict[str, bytes]:
        names = filter(pattern.fullmatch, files)
        contents = {name: read_limited(files[name], MAX_TEXT_BYTES) for name in names}
        return {name: content for name, content in contents.items() if content.strip()}

    base_names = _get_strings(card, "base_model")
    if snapshot.parent_directory and _SUMMARY in files:
        base_names += _get_strings(read_json(files[_SUMMARY]), "model")
    base_model = next(filter(_is_hub_id, base_names), None)
    stale_fields = _find_stale_fields(snapshot, card, card_path, base_model)
    base_languages = _get_strings(stale_fields, "language")
    card = {key: value for key, value in card.items() if value != stale_fields.get(key)}
    licenses = _get_strings(card, "license")
    if [item.lower() for item in licenses] in ([], ["other"]):
        licenses = _get_strings(card, "license_name") or licenses
    return CheckpointMetadata(
        _get_strings(card, "language"),
        [item for item in licenses if item.lower() != "unknown"],
        base_model,
        read_matching_files(_LICENSE_NAME),
        list(read_matching_files(_NOTICE_NAME).values()),
        base_languages,
    )


def _is_hub_id(name: str) -> bool:
    """Trainers record a local path, which may be private, in the same form as a hub id."""
    source = parse_repository(name)
    return bool(source and (find_published_variant(name) or is_cached_repository(source.repo)))


def compute_weight_digests(directory: Path) -> list[str]:
    return list(map(hash_file, sorted(directory.glob("*.safetensors"))))


def _find_stale_fields(
    snapshot: Snapshot, card: dict[str, Any], card_path: Path | None, base_model: str | None
) -> dict[str, Any]:
    """Return the card fields that `recover` generated, if the weights have changed since."""
    if isinstance(generated := card.get(RECOVERED_KEY), dict):
        is_current = generated.get("weights") == compute_weight_digests(snapshot.directory)
        return {} if is_current else generated
    # Version 0.2.0 recorded no hashes, so its generated fields always count as stale.
    if card_path and RECOVERED_SENTENCE in read_text(card_path, MAX_TEXT_BYTES):
        base = find_published_variant(base_model or "")
        return {"language": list(base.languages) if base else ["en"], "license": "mit"}
    return {}


def _read_card_fields(path: Path) -> dict[str, Any]:
    from huggingface_hub import RepoCard

    # RepoCard finds no metadata if the `---` delimiter has trailing whitespace.
    lines = (line.rstrip() for line in read_text(path, MAX_TEXT_BYTES).splitlines())
    try:
        fields = RepoCard("\n".join(lines) + "\n").data.to_dict()
    except Exception as error:  # RepoCard propagates the YAML parser's exceptions
        raise MoonshineError(
            f"The YAML metadata of {path} cannot be read ({get_first_line(error)}). Correct it."
        ) from error
    return {key.lower().replace("licence", "license"): value for key, value in fields.items()}


def _get_strings(fields: dict[str, Any], key: str) -> list[str]:
    value = fields.get(key)
    items = value if isinstance(value, list) else [value]
    # YAML parses the language code of Norwegian, "no", as false.
    texts = ("no" if item is False else str(item).strip() for item in items if item is not None)
    return [text for text in texts if text]
