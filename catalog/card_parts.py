"""A model card's generated part, and the user text that every writer preserves.

Two marker lines delimit the generated part, and the end marker contains its digest. User text is
everything outside the markers, and each metadata key that `_GENERATED_KEY` does not match.
"""

import hashlib
import itertools
import logging
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..runtime.files import read_text
from ..upstream.metadata import CARD_FILE, MAX_TEXT_BYTES

log = logging.getLogger(__name__)

_START = "<!-- moonshine-export: generated part. Write your own text above it or after its end. -->"
_END = "<!-- moonshine-export: end of the generated part, digest {}. Text from here on is kept. -->"
_END_PATTERN = r"(\w+)".join(map(re.escape, _END.split("{}")))
_CARD_PATTERN = re.compile(rf"(.*?){re.escape(_START)}(.*){_END_PATTERN}(.*)", re.DOTALL)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_GENERATED_KEY = re.compile(r"(license(_name|_link)?|language|pipeline_tag|tags|base_model) *:")
# Every generated card has this sentence. Those of versions 0.1.0 and 0.2.0 have no markers.
_SIGNATURE = "`catalog.json` has the hash of every source"


class UserText(NamedTuple):
    """The user's YAML metadata, and their Markdown before and after the generated part."""

    metadata: str = ""
    before: str = ""
    after: str = ""

    def is_within(self, other: UserText) -> bool:
        return all(part in whole for part, whole in zip(self, other, strict=True))


@dataclass(frozen=True)
class Card:
    """`metadata` and `body` are the generated part. `is_edited` is true if it was modified."""

    metadata: str = ""
    body: str = ""
    user_text: UserText = field(default_factory=UserText)
    is_edited: bool = False
    has_markers: bool = False

    @classmethod
    def read(cls, path: Path, is_pristine: bool = False) -> Card:
        """A missing `path` gives an empty card. `is_pristine`: a markerless card is unedited."""
        if not path.is_file():
            return cls()
        text = re.sub(r"\r\n?", "\n", read_text(path, MAX_TEXT_BYTES))
        yaml, text = match.groups() if (match := _FRONT_MATTER.fullmatch(text)) else ("", text)
        # A top-level key or comment starts a block, and indented lines and list items continue it.
        blocks = re.split(r"(?m)^(?=[^\s-])", yaml)
        metadata = "".join(filter(_GENERATED_KEY.match, blocks)).strip()
        user_metadata = "".join(itertools.filterfalse(_GENERATED_KEY.match, blocks)).strip()
        if _START in text and (match := _CARD_PATTERN.fullmatch(text)):
            before, body, digest, after = (part.strip("\n") for part in match.groups())
            is_edited = digest != compute_text_digest(f"{metadata} {body}")
            user_text = UserText(user_metadata, before.rstrip(), after.rstrip())
            return cls(metadata, body, user_text, is_edited, has_markers=True)
        if _SIGNATURE in text:
            return cls(metadata, text.strip(), UserText(user_metadata), not is_pristine)
        return cls(metadata, "", UserText(user_metadata, text.strip("\n").rstrip()), bool(metadata))

    @property
    def digest(self) -> str:
        return compute_text_digest(f"{self.metadata} {self.body}")

    def render(self) -> bytes:
        metadata = "\n".join(filter(None, (self.metadata, self.user_text.metadata)))
        end = _END.format("edited" if self.is_edited else self.digest)
        _, before, after = self.user_text
        parts = (f"---\n{metadata}\n---", before, _START, self.body, end, after)
        return ("\n\n".join(filter(None, parts)) + "\n").encode()

    def has_edits_missing_from(self, other: Card) -> bool:
        is_replaced = self.is_edited and self.digest != other.digest
        return is_replaced or not self.user_text.is_within(other.user_text)


def compute_text_digest(text: str) -> str:
    """Hash `text` with whitespace collapsed: editors change line endings and trailing spaces."""
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:16]


def back_up_card(path: Path, export_directory: Path) -> None:
    """Copy the card at `path` to a new, numbered sibling of `export_directory`."""
    names = (f"{export_directory.name}.edited-{n}.{CARD_FILE}" for n in itertools.count(1))
    backup = next(file for file in map(export_directory.with_name, names) if not file.exists())
    shutil.copyfile(path, backup)
    log.warning("Backed up the edited card as %s. Only text outside the markers is merged", backup)
