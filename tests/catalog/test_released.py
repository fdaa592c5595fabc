"""The records and cards that released versions wrote, which every later version must open.

released/VERSION contains the JSON files and the card of that version's exports of English Tiny
and of the tiny-en stand-in.
"""

import shutil
from pathlib import Path

import pytest

from moonshine_export import open_export, transcribe_long
from moonshine_export.catalog.card import CardSubject, generate_card, read_recorded_config
from moonshine_export.catalog.catalog import Catalog
from moonshine_export.catalog.validation_report import ValidationReport
from moonshine_export.runtime.decoding import AlignmentHeads
from moonshine_export.runtime.engine import describe_signature
from moonshine_export.runtime.files import read_json, round_trip_json
from moonshine_export.runtime.streaming.contract import Contract
from moonshine_export.runtime.streaming.sdk_contract import SdkConfig
from support.validation import is_contained

RELEASED_DIRECTORY = Path(__file__).with_name("released")
EXPORTS = sorted(path.parent for path in RELEASED_DIRECTORY.glob("*/*/catalog.json"))
parametrize_exports = pytest.mark.parametrize(
    "directory", EXPORTS, ids=lambda path: f"{path.parent.name}/{path.name}"
)


def test_fixtures_cover_both_released_versions():
    assert {path.parent.name for path in EXPORTS} == {"0.1.0", "0.2.0"}


@parametrize_exports
def test_released_records_round_trip(directory, tmp_path):
    catalog = Catalog.read(directory / "catalog.json")
    assert catalog.get_root_record(directory).directory_name == directory.name
    catalog.write(tmp_path / "catalog.json")
    ValidationReport.read(directory).write(tmp_path)
    for name in ("catalog.json", "validation.json"):
        assert is_contained(read_json(directory / name), read_json(tmp_path / name))


@parametrize_exports
def test_the_config_describes_the_same_model(directory):
    record = Catalog.read(directory / "catalog.json").get_root_record(directory)
    config = read_recorded_config(directory, record)
    heads = record.choices.alignment.heads if record.choices.alignment else ()
    assert AlignmentHeads.from_config(config, directory).heads == heads
    if record.job == "streaming" and record.options.client:
        sdk_config = SdkConfig.read(directory / "streaming_config.json")
        assert sdk_config.get_dimensions().items() <= config.items()
    elif record.job == "streaming":
        for graph, specs in Contract.from_config(config, directory).get_signatures().items():
            assert round_trip_json(describe_signature(specs)) == config["graphs"][graph]


@parametrize_exports
def test_a_card_is_regenerated_and_an_edit_to_the_released_card_is_detected(directory, tmp_path):
    catalog = Catalog.read(directory / "catalog.json")
    released_card = catalog.read_card(directory)
    subject = CardSubject.from_directory(
        directory, catalog.exports["."], catalog.sizes, released_card
    )
    card = generate_card({".": subject})
    assert "encoder" in card.body and not released_card.has_edits_missing_from(card)
    (tmp_path / "README.md").write_text((directory / "README.md").read_text() + "Mine.")
    assert catalog.read_card(tmp_path).has_edits_missing_from(card)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_bundle_transcribes_with_a_stored_config(bundles, clips, version, tmp_path):
    directory = shutil.copytree(bundles["exact"], tmp_path / "copy")
    config = shutil.copy(RELEASED_DIRECTORY / version / "tiny-en/config.json", directory)
    model = open_export(directory)
    assert list(model.alignment_heads.heads) == read_json(Path(config))["alignment"]["heads"]
    assert transcribe_long(model, clips[0].samples)["text"] == clips[0].text
