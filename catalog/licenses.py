"""Load Moonshine's two licence texts, and detect the licence id of a text."""

import json
import re
from pathlib import Path

from rapidfuzz.fuzz import ratio

from ..upstream.download import fetch_url
from ..upstream.variants import COMMUNITY

COMMUNITY_URL = (
    "https://raw.githubusercontent.com/moonshine-ai/moonshine/"
    "db88bffd14574212b6094a2e230d4f328029c31b/LICENSE"
)
COMMUNITY_SHA256 = "6148d7574a6554b7379b633cfd4c4fe5840c3f548d13bc83e00b52dc6fa00abd"
COMMUNITY_ID = "moonshine-ai-community"
POWERED_BY = "Powered by Moonshine AI"
# The Community License prescribes this wording.
COMMUNITY_ATTRIBUTION = (
    "This Moonshine AI Model is licensed under the Moonshine AI Community License, "
    "Copyright © Moonshine AI Ltd. All Rights Reserved"
)
# The hub's `license` value for a licence that has no hub id.
OTHER = "other"

_MIT_FILE = Path(__file__).parent / "templates/MIT.txt"
_MIT_START = "permission is hereby granted free of charge"
_COMMUNITY_TITLE = "moonshine ai community license agreement"
# The agreement has about 12,000 characters. A short text with its title is only a reference.
_MIN_AGREEMENT_LENGTH = 5000
_CC_TITLE = re.compile(
    r"(?:creative commons )?(?:legal code )?(?:attribution|cc by)( noncommercial| nc)?"
    r"( sharealike| sa)?( noderivatives| noderivs| nd)? ([234]) 0\b"
)
_HUB_IDS = re.compile(
    r"mit|apache-2\.0|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|[al]?gpl-3\.0|gpl-2\.0"
    r"|mpl-2\.0|openrail|unlicense|other"
)


def load_moonshine_license(license_name: str, hint: str) -> bytes:
    """Return Moonshine AI's text of `license_name`. `hint` is added to a download error."""
    if license_name != COMMUNITY:
        return _MIT_FILE.read_bytes()
    hint = f"This model may not be redistributed without the {COMMUNITY}. {hint}"
    return fetch_url(COMMUNITY_URL, COMMUNITY_SHA256, hint).read_bytes()


def has_community_license(text: bytes) -> bool:
    normalized = _normalize_text(text)
    return _COMMUNITY_TITLE in normalized and len(normalized) > _MIN_AGREEMENT_LENGTH


def has_moonshine_mit_license(text: bytes) -> bool:
    """Whether `text` is Moonshine's MIT License, or its repository's file with both licences."""
    normalized = _normalize_text(text)
    if has_community_license(text):
        return _MIT_START in normalized
    # With a second copyright holder, the text is also that holder's licence.
    notice = normalized.partition(_MIT_START)[0]
    has_holder = "useful sensors" in notice or "moonshine ai" in notice
    return has_holder and notice.count("copyright") == 1 and _is_mit(normalized)


def detect_license(text: bytes) -> str:
    """Return the licence id that matches the title or the whole of `text`, or OTHER."""
    normalized = _normalize_text(text)
    if _is_mit(normalized):
        return "mit"
    if normalized.startswith("apache license version 2 0"):
        return "apache-2.0"
    if match := _CC_TITLE.match(normalized):
        groups = zip(("nc", "sa", "nd"), match.groups(), strict=False)
        clauses = (name for name, group in groups if group)
        return "-".join(["cc-by", *clauses, f"{match[4]}.0"])
    return OTHER


def is_contradictory(text: bytes, license_id: str) -> bool:
    """Fine-tunes often copy "mit" from the base model's card, so `text` must confirm that id."""
    detected_id = detect_license(text)
    if detected_id == OTHER:
        return license_id == "mit" and "mit" not in _normalize_text(text).split()
    return license_id not in (detected_id, OTHER)


def normalize_license_id(name: str) -> str:
    """Convert `name` to a hub id: "CC BY-NC 4.0" becomes "cc-by-nc-4.0"."""
    slug = re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")
    return COMMUNITY_ID if slug.startswith(COMMUNITY_ID) else slug.removesuffix("-license")


def build_hub_fields(license_id: str) -> dict[str, str]:
    """The hub rejects an unknown `license_id`, so it goes into `license_name` under OTHER."""
    if license_id != OTHER and _HUB_IDS.fullmatch(license_id):
        return {"license": license_id}
    name = "custom" if license_id == OTHER else license_id
    return {"license": OTHER, "license_name": name, "license_link": "LICENSE"}


def _is_mit(normalized: str) -> bool:
    expected = _normalize_text(_MIT_FILE.read_bytes()).partition(_MIT_START)[2]
    notice, _, actual = normalized.partition(_MIT_START)
    # One more sentence, before or after, can make it another licence.
    return len(notice) < 160 and ratio(actual, expected) > 99


def _normalize_text(text: bytes) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", decode_text(text).lower()))


def decode_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), errors="replace")
