"""Resolve a checkpoint's name, languages, base model and licence."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import read_limited
from ..upstream.download import Snapshot, parse_repository
from ..upstream.metadata import MAX_TEXT_BYTES, CheckpointMetadata, read_metadata
from ..upstream.provenance import Provenance
from ..upstream.variants import (
    COMMUNITY,
    MIT,
    VARIANTS,
    Variant,
    find_published_variant,
    parse_language_code,
)
from .licenses import (
    COMMUNITY_ATTRIBUTION,
    COMMUNITY_ID,
    OTHER,
    POWERED_BY,
    decode_text,
    detect_license,
    has_community_license,
    has_moonshine_mit_license,
    is_contradictory,
    load_moonshine_license,
    normalize_license_id,
)
from .schema import FineTune, require_directory_name

log = logging.getLogger(__name__)

LICENSE_FILE = "LICENSE"
MOONSHINE_LICENSE_FILE = "LICENSE-MOONSHINE"
BASE_LICENSE_FILE = "LICENSE-BASE"
_PASS_LICENSE_HINT = "Save its text and pass LICENSE=FILE to make, or --license FILE."
_SAVE_LICENSE_HINT = f"Save its text as {MOONSHINE_LICENSE_FILE} in the checkpoint directory."
# The hub accepts these in a card's `language` field.
_NON_LANGUAGE_TAGS = ("multilingual", "code")
_AUTHOR = "Useful Sensors, Inc. (dba Moonshine AI)"


@dataclass(frozen=True)
class Overrides:
    """User-supplied values, which take precedence over the checkpoint's metadata."""

    name: str | None = None
    language: str | None = None
    license_id: str | None = None
    license_file: Path | None = None
    base_model: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            try:
                require_directory_name(self.name)
            except ValueError as error:
                raise UsageError(f"{error}. Choose another --name.") from error
        if self.language is not None and not parse_language_code(self.language):
            raise UsageError(f"--language must be a code such as de, got {self.language!r}.")
        if self.license_id is not None and not normalize_license_id(self.license_id):
            raise UsageError("--license-id is empty. Pass an id such as cc-by-4.0.")
        if self.base_model is not None and not parse_repository(self.base_model):
            raise UsageError(f"--base-model must be a hub OWNER/NAME, got {self.base_model!r}.")

    def read_license_text(self) -> bytes | None:
        if self.license_file is None:
            return None
        text = read_limited(self.license_file, MAX_TEXT_BYTES)
        if not text.strip():
            raise MoonshineError(f"{self.license_file} is empty. Pass the model's licence.")
        return text


@dataclass(frozen=True)
class Identity:
    """`variant` has the checkpoint's languages and the licence of its Moonshine base model."""

    variant: Variant
    name: str | None
    license_files: dict[str, bytes]
    fine_tune: FineTune | None = None
    notices: tuple[bytes, ...] = ()

    @property
    def license(self) -> str | None:
        """The catalog's `license` value. An MIT base does not restrict a derivative's licence."""
        if self.fine_tune is None:
            return self.variant.license
        base_license = COMMUNITY if self.variant.license == COMMUNITY else None
        license_id = None if self.fine_tune.license == COMMUNITY_ID else self.fine_tune.license
        return " and ".join(filter(None, (license_id, base_license))) or None


def resolve_identity(
    variant: Variant, provenance: Provenance, snapshots: Sequence[Snapshot], overrides: Overrides
) -> Identity:
    """`snapshots` contains the checkpoint and, if that is an adapter, its base model."""
    if published := variant if provenance.stand_in else _find_published(provenance):
        return _build_published_identity(variant, published, overrides)
    metadata = [read_metadata(snapshots[0])]
    base = provenance.base and _find_published(provenance.base)
    if provenance.base and not base:
        metadata.append(read_metadata(snapshots[1]))
    names = (overrides.base_model, *(entry.base_model for entry in metadata))
    published_bases = (find_published_variant(name or "") for name in names)
    base = base or next(filter(None, published_bases), None)
    base_repo = provenance.base and provenance.base.repo
    base_model = base_repo or overrides.base_model or metadata[0].base_model

    languages, language_source = _resolve_languages(variant, base, metadata, overrides)
    texts = [text for entry in metadata for text in entry.license_files.values()]
    override_text = overrides.read_license_text()
    texts = [override_text, *texts] if override_text else texts
    base_license = _resolve_base_license(base or variant, metadata, texts, overrides)
    license_id, license_text, id_source = _resolve_license(metadata[0], override_text, overrides)
    base_text = _find_base_license_text(base_license, texts, bool(license_text and override_text))
    files = _build_license_files(license_id, license_text, base_text)
    inherited_id = None
    if metadata[1:]:
        inherited_id, inherited_text, _ = _resolve_license(metadata[1], None, Overrides())
        files |= {BASE_LICENSE_FILE: inherited_text} if inherited_text else {}

    log.info("Language: %s, from %s", ", ".join(languages), language_source)
    if license_id:
        log.info("Licence: %s, from %s", license_id, id_source)
    else:
        log.info("Licence: the checkpoint specifies none. Pass --license-id to publish it")
    base_label = base_model or ("a local checkpoint" if provenance.base else "no known hub id")
    log.info("Base model: %s, under Moonshine AI's licence (%s)", base_label, base_license)
    return Identity(
        replace(variant, spoken_languages=languages, license=base_license),
        overrides.name,
        files,
        FineTune(base_license, license_id, base_model, inherited_id),
        tuple(notice for entry in metadata for notice in entry.notices),
    )


def _find_published(provenance: Provenance) -> Variant | None:
    """Match Moonshine's published weights by repository or, for a local copy, by SHA256."""
    digests = {digest for path, digest in provenance.files.items() if path != "config.json"}
    pinned = (variant for variant in VARIANTS if digests <= set(variant.source.sha256.values()))
    return find_published_variant(provenance.repo or "") or next(pinned, None)


def _build_published_identity(
    variant: Variant, published: Variant, overrides: Overrides
) -> Identity:
    license_id = COMMUNITY_ID if published.license == COMMUNITY else "mit"
    language = overrides.language
    is_relabeled = language and parse_language_code(language) != published.language
    if is_relabeled or normalize_license_id(overrides.license_id or license_id) != license_id:
        raise UsageError(
            f"These are Moonshine's own {published.name} weights, which keep their language and "
            "licence. Omit --language and --license-id, or pass your --checkpoint."
        )
    text = overrides.read_license_text() or load_moonshine_license(
        published.license, _PASS_LICENSE_HINT
    )
    variant = replace(variant, spoken_languages=published.languages, license=published.license)
    return Identity(variant, overrides.name, {LICENSE_FILE: text})


def _resolve_languages(
    variant: Variant, base: Variant | None, metadata: list[CheckpointMetadata], overrides: Overrides
) -> tuple[tuple[str, ...], str]:
    if overrides.language:
        return (f"{parse_language_code(overrides.language)}",), "--language"
    # Users run `make export-en` for any fine-tune, so "en" is not an explicit choice.
    is_explicit = variant.language != "en"
    if codes := _parse_languages(metadata[0]):
        codes.sort(key=lambda code: not (is_explicit and code == variant.language))
        return tuple(codes), "the checkpoint's card"
    inherited = _parse_languages(metadata[-1]) or metadata[-1].base_languages
    inherited = inherited or (base.languages if base else ())
    if inherited and not is_explicit:
        return tuple(inherited), "the base model (override with --language)"
    return variant.languages, f"the variant {variant.name} (override with --language)"


def _parse_languages(metadata: CheckpointMetadata) -> list[str]:
    tags = [tag for tag in metadata.languages if tag.lower() not in _NON_LANGUAGE_TAGS]
    codes = {tag: parse_language_code(tag) for tag in tags}
    if unknown := [tag for tag, code in codes.items() if not code]:
        raise MoonshineError(
            f"The checkpoint's card has the language {unknown[0]!r}, which is not a code such as "
            "de. Correct the card, or pass --language."
        )
    return list(dict.fromkeys(f"{code}" for code in codes.values()))


def _resolve_base_license(
    base: Variant, metadata: list[CheckpointMetadata], texts: list[bytes], overrides: Overrides
) -> str:
    """The Community License binds every derivative, so its id or text anywhere selects it."""
    ids = [overrides.license_id or "", *(name for entry in metadata for name in entry.licenses)]
    has_id = COMMUNITY_ID in map(normalize_license_id, ids)
    has_text = any(has_community_license(t) and not has_moonshine_mit_license(t) for t in texts)
    return COMMUNITY if has_id or has_text else base.license


def _find_base_license_text(base_license: str, texts: list[bytes], is_override_used: bool) -> bytes:
    is_match = has_moonshine_mit_license if base_license == MIT else has_community_license
    hint = _SAVE_LICENSE_HINT if is_override_used else _PASS_LICENSE_HINT
    return next(filter(is_match, texts), None) or load_moonshine_license(base_license, hint)


def _is_moonshine_license(text: bytes) -> bool:
    return has_moonshine_mit_license(text) or has_community_license(text)


def _resolve_license(
    metadata: CheckpointMetadata, override_text: bytes | None, overrides: Overrides
) -> tuple[str | None, bytes | None, str]:
    """Return the id and text of the checkpoint's licence, and the source of the id."""
    override_id = overrides.license_id and normalize_license_id(overrides.license_id)
    if override_text and not _is_moonshine_license(override_text):
        if override_id and is_contradictory(override_text, override_id):
            raise UsageError(f"{overrides.license_file} contradicts --license-id {override_id}.")
        source = "--license-id" if override_id else "--license"
        return override_id or detect_license(override_text), override_text, source
    files = {k: v for k, v in metadata.license_files.items() if not _is_moonshine_license(v)}
    text = b"\n\n".join(files.values()) or None
    names = " and ".join(files)
    if override_id:
        if text and is_contradictory(text, override_id):
            log.info("Skipping the checkpoint's %s, which is not %s", names, override_id)
            text = None
        return override_id, text, "--license-id"
    card_ids = list(dict.fromkeys(filter(None, map(normalize_license_id, metadata.licenses))))
    if card_ids[1:] or (card_ids and text and is_contradictory(text, card_ids[0])):
        conflict = card_ids[1] if card_ids[1:] else f"its {names} contains another licence"
        raise MoonshineError(
            f"The checkpoint's card says {card_ids[0]}, and {conflict}. "
            "Correct the card, or pass --license-id."
        )
    # The id "other" does not identify a licence.
    if card_ids and card_ids[0] != OTHER:
        return card_ids[0], text, "the checkpoint's card"
    return detect_license(text) if text else None, text, f"the checkpoint's {names}"


def _build_license_files(
    license_id: str | None, license_text: bytes | None, base_text: bytes
) -> dict[str, bytes]:
    if license_text is None and license_id in (None, COMMUNITY_ID):
        return {LICENSE_FILE: base_text}
    placeholder = (
        f"The author of this model gives its licence as {license_id}, and supplied no text of it.\n"
        f"{MOONSHINE_LICENSE_FILE} has the terms of the model that it was made from.\n"
    )
    return {LICENSE_FILE: license_text or placeholder.encode(), MOONSHINE_LICENSE_FILE: base_text}


def write_license_files(directory: Path, identity: Identity, changes: Sequence[str]) -> None:
    for name, text in identity.license_files.items():
        (directory / name).write_bytes(text)
    (directory / "NOTICE").write_bytes(_build_notice(identity, changes).encode())


def _build_notice(identity: Identity, changes: Sequence[str]) -> str:
    """Return NOTICE: Moonshine AI's attribution, then each other notice in a separate section."""
    file = next(n for n in (MOONSHINE_LICENSE_FILE, LICENSE_FILE) if n in identity.license_files)
    if identity.variant.license == COMMUNITY:
        attribution = f"{COMMUNITY_ATTRIBUTION}\n\n{POWERED_BY}"
    elif identity.fine_tune:
        attribution = f"This model was made from a Moonshine model by {_AUTHOR}. See {file}."
    else:
        attribution = f"This Moonshine model is by {_AUTHOR}. See {file}."
    if identity.fine_tune:
        changes = ["The weights are a checkpoint's, which may have been trained further.", *changes]
    change_list = "".join(f"- {change}\n" for change in changes)
    export_notice = (
        "What follows is by moonshine-export, not by Moonshine AI.\n\n"
        f"The model was changed in these ways:\n{change_list}\n"
        "Any .wav file here is synthetic speech. Any moonshine_timestamps.py is part of\n"
        "moonshine-export, under the MIT License."
    )
    notices = [
        f"The checkpoint's own notice:\n\n{decode_text(n).strip()}" for n in identity.notices
    ]
    return "\n\n----\n".join([attribution, *notices, export_notice]) + "\n"
