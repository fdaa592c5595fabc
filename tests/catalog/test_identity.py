"""A fine-tune's name, languages and licence, from the checkpoint to the card and the hub."""

import json
import re

import pytest
from huggingface_hub import ModelCard, hf_hub_download

from moonshine_export.catalog import licenses
from moonshine_export.catalog.catalog import read_record
from moonshine_export.catalog.identity import Overrides, resolve_identity
from moonshine_export.catalog.verify import verify, write_catalog
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.upstream.download import Snapshot
from moonshine_export.upstream.metadata import read_metadata
from moonshine_export.upstream.provenance import Provenance
from moonshine_export.upstream.variants import COMMUNITY, MIT, find_variant
from support.fine_tunes import CC_BY_NC, COMMUNITY_TEXT, write_card
from support.programs import run
from support.small_exports import write_stub_bundle, write_stub_streaming

MOONSHINE_MIT = licenses.load_moonshine_license(MIT, "").decode()
THIRD_PARTY_MIT = MOONSHINE_MIT.replace("Useful Sensors, Inc. (dba Moonshine AI)", "The trainers")
FINE_TUNE = Provenance(files={"model.safetensors": "tuned"})


def build_identity(
    tmp_path, card=(), files=None, variant_name="tiny-en", job="attention", **overrides
):
    directory = write_card(tmp_path / "checkpoint", *card)
    for name, text in (files or {}).items():
        (directory / name).write_text(text)
    if "license_file" in overrides:
        (tmp_path / "override").write_text(overrides["license_file"])
        overrides["license_file"] = tmp_path / "override"
    variant = find_variant(job, variant_name, any_language=True)
    return resolve_identity(variant, FINE_TUNE, [Snapshot(directory)], Overrides(**overrides))


def build_card(tmp_path, identity):
    return ModelCard.load(write_stub_bundle(tmp_path, identity=identity) / "README.md")


def test_checkpoint_metadata_takes_precedence_over_the_variant(tmp_path, caplog):
    card = ("language: de", "license: cc-by-nc-4.0", "base_model: UsefulSensors/moonshine-tiny")
    files = {"LICENSE.txt": CC_BY_NC, "NOTICE": "Trained on public speech."}
    with caplog.at_level("INFO", "moonshine_export"):
        identity = build_identity(tmp_path, card, files)
    assert "Language: de, from the checkpoint's card" in caplog.text
    directory = write_stub_bundle(tmp_path, identity=identity)
    card = ModelCard.load(directory / "README.md")
    assert (card.data.license, card.data.language) == ("cc-by-nc-4.0", ["de"])
    assert card.data.base_model == ["UsefulSensors/moonshine-tiny"]
    assert "tiny-en" not in card.text and "The model is by Moonshine AI" not in card.text
    assert (directory / "LICENSE").read_text() == CC_BY_NC
    assert (directory / "LICENSE-MOONSHINE").read_text() == MOONSHINE_MIT
    assert "Trained on public speech." in (directory / "NOTICE").read_text()
    assert json.loads((directory / "catalog.json").read_text())["license"] == "cc-by-nc-4.0"
    assert directory.name == "tiny-en-fast" and verify(directory) == []


@pytest.mark.parametrize(
    ("card", "variant_name", "overrides", "expected"),
    [
        ([], "tiny-fr", {}, ("fr",)),
        ([], "base-pt_BR", {}, ("pt",)),
        (["language: no"], "tiny-en", {}, ("no",)),
        (["language: [deu, en, multilingual]"], "tiny-en", {}, ("de", "en")),
        (["language: [de, fr]"], "tiny-fr", {}, ("fr", "de")),
        (["language: tl"], "tiny-fr", {}, ("tl",)),
        (["language: German"], "tiny-en", {"language": "DE-ch"}, ("de",)),
        (["base_model: team/other"], "tiny-en", {}, ("en",)),
    ],
)
def test_languages_resolve_from_override_card_or_variant(
    tmp_path, card, variant_name, overrides, expected
):
    assert (
        build_identity(tmp_path, card, variant_name=variant_name, **overrides).variant.languages
        == expected
    )


@pytest.mark.parametrize(
    ("card", "files", "overrides", "expected"),
    [
        ([], {}, {}, None),
        (["license: other"], {}, {}, None),
        (["license: unknown"], {"LICENSE": MOONSHINE_MIT}, {}, None),
        ([], {}, {"license_file": MOONSHINE_MIT}, None),
        ([], {"LICENCE.md": "# " + CC_BY_NC}, {}, "cc-by-nc-4.0"),
        ([], {"LICENSE": THIRD_PARTY_MIT}, {}, "mit"),
        ([], {"LICENSE": THIRD_PARTY_MIT + "No commercial use is allowed."}, {}, "other"),
        ([], {"LICENSE": "Ours alone, unlike the Apache License, Version 2.0."}, {}, "other"),
        (["license: other", "license_name: team-terms"], {}, {}, "team-terms"),
        (["license: mit"], {}, {"license_file": CC_BY_NC}, "cc-by-nc-4.0"),
        (["license: mit"], {"LICENSE": CC_BY_NC}, {"license_id": "CC BY 4.0"}, "cc-by-4.0"),
    ],
)
def test_only_an_explicit_license_is_recorded(tmp_path, card, files, overrides, expected):
    identity = build_identity(tmp_path, card, files, **overrides)
    data = build_card(tmp_path, identity).data
    assert identity.license == expected
    assert (data.license_name or data.license) == {"other": "custom"}.get(expected, expected)
    assert MOONSHINE_MIT.encode() in identity.license_files.values()
    assert not licenses.is_contradictory(identity.license_files["LICENSE"], expected or "mit")


@pytest.mark.parametrize(
    ("card", "files", "overrides", "cause"),
    [
        (["license: mit"], {"LICENSE": CC_BY_NC}, {}, "says mit, and its LICENSE"),
        (["license: mit"], {"LICENSE": "All rights reserved."}, {}, "--license-id"),
        ([], {}, {"license_file": CC_BY_NC, "license_id": "mit"}, "contradicts --license-id mit"),
        (["language: German"], {}, {}, "--language"),
        (["language: [de"], {}, {}, "README.md cannot be read"),
        ([], {}, {"name": "../up"}, "--name"),
    ],
)
def test_conflicting_or_invalid_metadata_is_rejected(tmp_path, card, files, overrides, cause):
    with pytest.raises(MoonshineError, match=cause):
        build_identity(tmp_path, card, files, **overrides)


@pytest.mark.parametrize(
    ("card", "variant_name"),
    [
        (["base_model: UsefulSensors/moonshine-tiny-ja"], "tiny-en"),
        ([], "tiny-ja"),
        ([], "tiny-en"),
    ],
)
def test_a_fine_tune_inherits_the_community_license(tmp_path, card, variant_name):
    files = {"LICENSE-MOONSHINE": COMMUNITY_TEXT}
    identity = build_identity(tmp_path, [*card, "license: apache-2.0"], files, variant_name)
    directory = write_stub_bundle(tmp_path, identity=identity)
    card = ModelCard.load(directory / "README.md")
    assert identity.license == f"apache-2.0 and {COMMUNITY}"
    assert card.data.license_name == "moonshine-ai-community" and "apache-2.0" in card.text
    assert (directory / "LICENSE-MOONSHINE").read_text() == COMMUNITY_TEXT
    assert (directory / "NOTICE").read_text().startswith(licenses.COMMUNITY_ATTRIBUTION)


def test_an_adapter_inherits_the_language_and_license_of_a_fine_tuned_base(tmp_path):
    base = write_card(tmp_path / "base", "language: de")
    (base / "LICENSE").write_text(CC_BY_NC)
    snapshots = [Snapshot(write_card(tmp_path / "lora", f"base_model: {base}")), Snapshot(base)]
    source = Provenance(files={"adapter": "a"}, base=FINE_TUNE)
    variant = find_variant("attention", "tiny-en")
    identity = resolve_identity(variant, source, snapshots, Overrides())
    card = build_card(tmp_path, identity)
    assert (card.data.language, card.data.license, card.data.base_model) == (["de"], None, None)
    assert "cc-by-nc-4.0" in card.text
    assert identity.license_files["LICENSE-BASE"] == CC_BY_NC.encode()


def test_only_a_known_hub_id_or_an_override_is_recorded_as_base_model(local_hub, tmp_path):
    def export_base_model(name, **overrides):
        (directory := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        identity = build_identity(directory, [f"base_model: {name}"], **overrides)
        export = write_stub_bundle(directory, identity=identity)
        texts = "".join((export / file).read_text() for file in ("README.md", "catalog.json"))
        assert (name in texts) == (identity.fine_tune.base_model == name)
        return identity.fine_tune.base_model

    assert export_base_model("clients/acme") is None
    assert export_base_model("clients/acme", base_model="team/public") == "team/public"
    local_hub.add("team/cached", {"config.json": b"{}"})
    hf_hub_download("team/cached", "config.json")
    assert export_base_model("team/cached") == "team/cached"


def test_metadata_in_a_card_recovered_by_version_0_2_0_is_ignored(tmp_path):
    directory = write_card(tmp_path / "checkpoint", "license: mit", "language: [en]")
    with (directory / "README.md").open("a") as card:
        card.write("moonshine-export wrote this folder for transformers, from a local checkpoint.")
    variant = find_variant("attention", "tiny-de", any_language=True)
    identity = resolve_identity(variant, FINE_TUNE, [Snapshot(directory)], Overrides())
    assert (identity.variant.languages, identity.license) == (("de",), None)


def test_published_weights_keep_their_identity_under_any_variant(tmp_path):
    variant = find_variant("attention", "base-en")
    (tmp_path / "license").write_text("The terms.")
    japanese = Provenance("UsefulSensors/moonshine-base-ja", files={"model.safetensors": "x"})
    identity = resolve_identity(variant, japanese, [], Overrides(license_file=tmp_path / "license"))
    assert (identity.variant.language, identity.license) == ("ja", COMMUNITY)
    assert identity.license_files == {"LICENSE": b"The terms."}
    copied = Provenance(files=dict(variant.source.sha256))
    assert resolve_identity(variant, copied, [], Overrides()).license == MIT
    with pytest.raises(MoonshineError, match="Moonshine's own base-en weights"):
        resolve_identity(variant, copied, [], Overrides(license_id="cc0-1.0"))


@pytest.mark.parametrize(
    ("job", "name", "rate"),
    [
        ("attention", "tiny-ja", 13),
        ("attention", "tiny-fr", 20),
        ("streaming", "small-hi", 60),
        ("streaming", "tiny-en", 6.5),
        ("streaming", "tiny-ja", 13),
        ("streaming", "tiny-zh", 13),
        ("streaming", "tiny-ar", 13),
    ],
)
def test_tokens_per_second_depends_on_the_writing_system(job, name, rate):
    assert find_variant(job, name, any_language=True).tokens_per_second == rate


@pytest.mark.parametrize("contract", ["anira", "fast"])
def test_a_streaming_card_shows_the_token_rate_of_its_language(tmp_path, contract):
    identity = build_identity(tmp_path, job="streaming", variant_name="tiny-ja")
    card = (write_stub_streaming(tmp_path, contract, identity) / "README.md").read_text()
    assert re.search(r"after\s+13 (calls|tokens) per second", card) and "6.5" not in card


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_is_read_with_a_bom_and_crlf(tmp_path, encoding):
    (tmp_path / "readme.md").write_bytes("\r\n--- \r\nLanguage: de \r\n--- ".encode(encoding))
    assert read_metadata(Snapshot(tmp_path)).languages == ["de"]


def test_an_unpublished_language_requires_a_checkpoint():
    with pytest.raises(MoonshineError, match="Pass your own with --checkpoint"):
        find_variant("attention", "tiny-fr")


def test_a_public_release_requires_a_license(hub, tmp_path):
    directory = write_stub_bundle(tmp_path, identity=build_identity(tmp_path, name="wards"))
    assert directory.name == "wards-fast"
    assert "wards (fast)" in (directory / "README.md").read_text()
    hub.add("team/open", {})
    for target in (["team/new", "--public"], ["team/open"]):
        result = run("publish", directory, "--repo", *target, env=hub.env, status=1)
        assert "--license-id" in result.stderr
    assert "team/new" not in hub.repos and not hub.repos["team/open"].files
    run("publish", directory, "--repo", "team/new", env=hub.env)


def test_a_release_with_mixed_licenses_has_the_license_id_other(hub, tmp_path):
    identity = build_identity(tmp_path, job="streaming", name="wards", license_file=CC_BY_NC)
    for export_identity in (identity, None):
        directory = write_stub_streaming(tmp_path / "both", "anira", export_identity)
    assert write_catalog(directory.parent).license == "MIT and cc-by-nc-4.0"
    run("publish", directory.parent, "--repo", "team/both", env=hub.env)
    card = ModelCard(hub.repos["team/both"].files["README.md"].decode())
    assert (card.data.license, card.data.license_link) == ("other", None)
    assert "### wards" in card.text
    assert read_record(directory.parent / "wards").license == "cc-by-nc-4.0"
