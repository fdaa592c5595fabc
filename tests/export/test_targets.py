"""Adding a target takes one Target record and one card template."""

from moonshine_export import ExportOptions, export_attention, open_export, transcribe_long
from moonshine_export.catalog import card
from moonshine_export.export.registry import PIPELINES
from moonshine_export.runtime import targets
from moonshine_export.runtime.attention.layout import Layout
from moonshine_export.runtime.targets import DecoderSpec, Target
from moonshine_export.validate.clients.drivers import get_drivers
from support.programs import format_failures


def test_custom_target_is_built_validated_described_and_opened(
    tiny_source, small_validation_set, clips, monkeypatch, tmp_path
):
    layout = Layout("toy/encoder.onnx", ("toy/decoder.ort",), ("tokens.txt",))
    toy = Target("fused", "toy", "fast", None, "toy", layout, (DecoderSpec("cacheless"),))
    (tmp_path / "toy.md").write_text(
        '{% set heading = "Toy speech" %}{% set introduction = "It is for a toy." %}\n'
        "## Use in the toy\n\nCopy {{ name }}, which has {{ num_layers }} layers."
    )
    monkeypatch.setattr(targets, "TARGETS", [*targets.TARGETS, toy])
    monkeypatch.setattr(card, "TEMPLATE_DIRECTORIES", [*card.TEMPLATE_DIRECTORIES, tmp_path])

    (outcome,) = export_attention("tiny-en", options=ExportOptions(out=tmp_path), clients="toy")
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    assert {outcome.verdict.get_status(name) for name in layout.files} == {"passed"}
    text = (outcome.folder / "README.md").read_text()
    assert "# Toy speech" in text and "Copy tiny-en-toy, which has 6 layers." in text
    assert transcribe_long(open_export(outcome.folder), clips[0].samples)["text"] == clips[0].text


def test_every_target_has_a_pipeline_a_template_and_known_drivers():
    for target in targets.TARGETS:
        assert target.pipeline in PIPELINES
        assert (card.TEMPLATE_DIRECTORIES[0] / f"{target.template}.md").is_file()
        assert [driver.package for driver in get_drivers(target)] == list(target.drivers)
        assert targets.find_target(target.profile, target.contract, target.client) is target
