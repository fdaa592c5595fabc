"""The small trained streaming model in Moonshine's SDK. `make test-clients` runs this."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moonshine_export import ExportOptions, export_streaming
from moonshine_export.export.streaming.pipeline import SDK_OPTIONS
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.runtime.audio.segments import normalize_loudness
from moonshine_export.upstream.streaming_source import open_streaming_source
from moonshine_export.upstream.variants import find_variant
from moonshine_export.validate.clients.drivers import Request, get_drivers
from moonshine_export.validate.clients.transcripts import NO_SPECULATION
from moonshine_export.validate.pytorch_reference import PyTorchReference
from support.browser import get_page_text, needs_chromium
from support.programs import format_failures, read_card_program, run

parametrize_driver = pytest.mark.parametrize(
    "driver", get_drivers(SDK_OPTIONS.target), ids=lambda driver: driver.name
)


@pytest.fixture(scope="module")
def directory(checkpoint, tmp_path_factory):
    options = ExportOptions(checkpoint, tmp_path_factory.mktemp("out"))
    outcome = export_streaming("tiny-en", options=options, client="moonshine")
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    client_statuses = [check.status for check in outcome.verdict.checks if "runs in" in check.name]
    assert client_statuses == ["passed"] * 4
    (outcome.folder.parent / "node_modules").symlink_to(Path(sys.prefix, "node_modules"))
    return outcome.folder


@pytest.fixture(scope="module")
def transcripts(directory, checkpoint, clips):
    """transformers' transcript of each WAV file, by path."""
    source = open_streaming_source(find_variant("streaming", "tiny-en"), checkpoint)
    texts = {}
    for name, clip in zip(("speech", "other"), clips, strict=False):
        samples = np.pad(normalize_loudness(clip.samples), (0, 16000))
        write_wav(directory.parent / f"{name}.wav", samples)
        tokens = PyTorchReference(source.model, samples).decode_greedy(60, len(source.pieces))
        texts[directory.parent / f"{name}.wav"] = source.tokenizer.text(tokens)
    return texts


@parametrize_driver
def test_live_and_file_modes_give_the_same_text_and_word_timestamps(directory, transcripts, driver):
    request = Request(directory, "tiny_streaming", 13, word_times=True)
    live_request = replace(request, live=True)
    requests = (request, replace(live_request, options=NO_SPECULATION), live_request)
    from_file, live, with_drafts = (driver.run(r, list(transcripts), 120) for r in requests)
    for results in (from_file, live, with_drafts):
        assert [result["text"] for result in results] == list(transcripts.values())
    assert [word for word, *_ in live[0]["words"]] == live[0]["text"].split()
    assert live[0]["words"][-1][2] == pytest.approx(from_file[0]["words"][-1][2], abs=0.1)
    # The card warns of this. If it is no longer true, the card should change.
    assert with_drafts[0]["words"][-1][2] == 0


@parametrize_driver
@pytest.mark.parametrize("live", [False, True])
def test_a_key_term_changes_the_transcript_only_with_a_high_boost(
    directory, transcripts, driver, live
):
    def transcribe(**options):
        request = Request(
            directory, "tiny_streaming", 13, live=live, options=tuple(options.items())
        )
        return driver.run(request, list(transcripts)[:1], 120)[0]["text"]

    assert transcribe(keyterms="station,yellow") == next(iter(transcripts.values()))
    assert "yellow" in transcribe(keyterms="yellow", keyterm_boost="30")


def test_the_cards_python_program_runs(directory, transcripts):
    code = read_card_program(directory, "python")
    lines = run(code, program=[sys.executable, "-c"], cwd=directory.parent).stdout
    assert lines.splitlines()[0] == next(iter(transcripts.values())) and "('morning', " in lines


@needs_chromium
def test_the_cards_page_runs_live_and_so_does_a_file_with_a_key_term(directory, transcripts):
    page = read_card_program(directory, "html")
    offline = page.replace("stream.transcribe();\n  text", "transcriber.transcribe(audio);\n  text")
    offline = offline.replace("const options = {", 'const options = { keyterms: "station",')
    assert "transcriber.transcribe(audio)" in offline
    for html in (page, offline):
        text = get_page_text(directory.parent, html)
        assert (
            text.splitlines()[0] == next(iter(transcripts.values())) and '"text":"morning"' in text
        )
