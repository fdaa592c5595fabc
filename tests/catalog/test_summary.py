"""An export's terminal summary, and the section order of its card."""

import shlex

from moonshine_export import Outcome
from moonshine_export.catalog.summary import build_metric_rows
from moonshine_export.catalog.validation_report import Check, Metric, ValidationReport, build_check
from moonshine_export.cli.export import print_next_steps, report_outcomes


def test_each_metric_is_shown_once_at_its_worst_ratio_to_the_threshold():
    metrics = {
        "one file": [Metric("logits error", 0.05, 0.06, "noise", "first call"), Metric("calls", 9)],
        "another": [Metric("logits error", 0.07, 0.2, "long"), Metric("words differing", 0.5)],
        "runs in sherpa-onnx": [Metric("words differing", 0.25, 0.1)],
        "float": [Metric("encoder deviation", 4e-6, 1e-4)],
    }
    report = ValidationReport([build_check(name, ["a.ort"], metrics[name]) for name in metrics])
    assert build_metric_rows(report) == [
        ("Logits, relative L2 error", "5%", "6%", "passed", "noise"),
        ("Transcript, WER against PyTorch", "50%", "none", "reported", ""),
        ("Transcript in sherpa-onnx, WER against our decoding", "25%", "10%", "FAILED", ""),
        ("Encoder output, normalized max error", "0.0004%", "0.01%", "passed", ""),
    ]
    report.stand_in = True
    assert "Transcript, WER against PyTorch" not in [row[0] for row in build_metric_rows(report)]


def test_the_summary_lists_skipped_checks_and_next_commands(tmp_path, capsys):
    checks = [
        Check("loads", ["a.ort"], "passed"),
        Check("client", [], "not run", note="it is absent"),
    ]
    directory = tmp_path / "my $models"
    outcome = Outcome(directory, ValidationReport(checks), {"a.ort": 2_000_000, "test.wav": 1})
    report_outcomes([outcome], as_json=False, failure_hint="")
    print_next_steps(outcome, str(tmp_path))
    stdout = capsys.readouterr().out
    assert "passed 1 of its 2 checks. The rest were not run" in stdout
    assert "Note: it is absent." in stdout
    assert f" --checkpoint {tmp_path} --audio" in stdout
    (command_line,) = (line for line in stdout.splitlines() if line.startswith("Try it:"))
    assert shlex.split(command_line)[-3:] == [
        "transcribe",
        str(directory),
        str(directory / "test.wav"),
    ]


def test_card_sections_run_from_introduction_to_tensors(stub_bundle):
    card = (stub_bundle / "README.md").read_text()
    sections = (
        "turns speech into text",
        "## Use",
        "## Size and accuracy",
        "### Origin",
        "### Tensors",
    )
    offsets = [card.index(section) for section in sections]
    assert offsets == sorted(offsets) and "\n#" not in card[offsets[-1] :]
