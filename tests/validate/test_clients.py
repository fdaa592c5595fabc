"""The check of a missing or failing client, and the attention map for Moonshine's SDK."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moonshine_export import ExportOptions, export_attention
from moonshine_export.export.graphs.sdk_map import add_sdk_map
from moonshine_export.graph.builder import declare_output, make_value
from moonshine_export.runtime.decoding import AlignmentHeads, Decoded
from moonshine_export.runtime.errors import UsageError
from moonshine_export.runtime.text.tokens import Tokens
from moonshine_export.validate.clients import transcripts
from moonshine_export.validate.clients.drivers import Driver, Request
from moonshine_export.validate.clients.sdk_alignment import compute_sdk_map
from support.graphs import FLOAT, create_model, run_graph

TEN_WORDS = "a b c d e f g h i j"


def run_client_check(driver, tmp_path, low_margin_prefixes=()):
    samples = np.zeros(160, np.float32)
    clips = [transcripts.ReferenceTranscript(samples, TEN_WORDS, low_margin_prefixes)]
    return transcripts.check_client(driver, Request(tmp_path, "tiny", 13), ["model"], clips, "en")


@pytest.mark.parametrize(
    ("program", "status", "note"),
    [
        ("""print('{"text": "A b c d e f g h i x."}')""", "passed", ""),
        (
            """print('{"text": "a b c d e f g h"}')""",
            "failed",
            "transcribed 'a b c d e f g h', expected",
        ),
        ("import os; os.kill(os.getpid(), 9)", "failed", "The client crashed (Killed"),
        ("import time; time.sleep(60)", "failed", "The client timed out after"),
        ("raise SystemExit('no kernel')", "failed", "The client failed: no kernel"),
        ("pass", "failed", "The client failed"),
    ],
)
def test_client_check_reports_each_failure_mode(monkeypatch, tmp_path, program, status, note):
    monkeypatch.setattr(Driver, "build_command", lambda *_: [sys.executable, "-c", program])
    if "sleep" in program:
        monkeypatch.setattr(transcripts, "TIMEOUT_SECONDS", 0.2)
    check = run_client_check(Driver("The client", "numpy", "any"), tmp_path)
    assert check.status == status and note in check.note


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a b x y", (0, 2)), ("a x cc d", (1, 4)), ("a b cc d e", (1, 4)), ("", (4, 4))],
)
def test_transcript_may_diverge_only_at_a_near_tie(text, expected):
    pieces = [b"<unk>", b"<s>", b"</s>", *(f"▁{word}".encode() for word in "abcdx"), b"c"]
    top_probabilities = [{3: 1.0}, {4: 0.9, 7: 0.1}, {5: 1.0}, {8: 0.5, 7: 0.4}, {6: 1.0}]
    decoded = Decoded([3, 4, 5, 8, 6], top_probabilities=top_probabilities)
    reference = transcripts.ReferenceTranscript.from_audio(
        np.zeros(9), lambda _: decoded, Tokens("any", pieces)
    )
    assert (reference.text, reference.low_margin_prefixes) == ("a b cc d", ("a b c",))
    assert reference.count_differences(text, "en") == expected


def test_a_client_is_not_compared_when_each_first_token_is_a_near_tie(monkeypatch, tmp_path):
    program = """print('{"text": "nonsense"}')"""
    monkeypatch.setattr(Driver, "build_command", lambda *_: [sys.executable, "-c", program])
    check = run_client_check(
        Driver("The client", "numpy", "any"), tmp_path, low_margin_prefixes=("",)
    )
    assert check.status == "not run" and "not compared: only 0 words" in check.note


@pytest.mark.parametrize(("program", "installer"), [("any", "pip"), ("any.mjs", "npm")])
def test_a_missing_client_is_not_run(tmp_path, program, installer):
    check = run_client_check(Driver("The client", "absent-client", program), tmp_path)
    assert check.status == "not run" and f"{installer} install absent-client" in check.note


@pytest.mark.parametrize("version", [None, "v24.19.0"])
def test_a_web_client_is_not_run_without_node_26(monkeypatch, tmp_path, version):
    (tmp_path / "node_modules/client").mkdir(parents=True)
    (tmp_path / "node_modules/client/package.json").write_text('{"version": "1"}')
    if version:
        (tmp_path / "node").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "node").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    check = run_client_check(Driver("The client", "client", "any.mjs"), tmp_path)
    assert check.status == "not run" and "needs Node 26 on the PATH" in check.note


@pytest.mark.parametrize(
    ("client", "profile", "message"),
    [("android", "fast", "no client"), ("onnx", "exact", "--profile")],
)
def test_invalid_client_is_rejected_before_the_source_is_opened(client, profile, message):
    with pytest.raises(UsageError, match=message):
        export_attention("tiny-en", [profile], ExportOptions("no such directory"), clients=[client])


@settings(max_examples=25)
@given(st.sets(st.integers(0, 3)), st.integers(-200, 200), st.integers(1, 12))
def test_sdk_map_subgraph_matches_the_numpy_reference(heads, milliseconds, frames):
    alignment_heads = AlignmentHeads(tuple(sorted(heads)), milliseconds / 1000)
    shape = (1, 2, 3, frames)
    model, op = create_model(*(make_value(name, FLOAT, shape) for name in "ab"))
    for layer, value in enumerate(model.graph.inputs):
        model.graph.outputs.append(
            declare_output(op.Identity(value), f"cross_attentions.{layer}", shape)
        )
    first, second = np.random.default_rng(frames).random((2, *shape), np.float32)
    actual = run_graph(add_sdk_map(model, alignment_heads, 0.02), {"a": first, "b": second})
    attention = np.concatenate([first, second], axis=1)[0].swapaxes(0, 1)
    expected = compute_sdk_map(attention, alignment_heads, 0.02)
    np.testing.assert_allclose(actual["cross_attentions.1"][0, 0], expected, atol=1e-5)
    np.testing.assert_array_equal(actual["layer_attention.1"], second)
