"""Each client export of English Tiny, in the real clients. `make test-clients` runs this."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from moonshine_export import (
    ExportOptions,
    align_text,
    check_export,
    evaluate,
    export_attention,
    open_export,
    transcribe_long,
    verify,
)
from moonshine_export.catalog.validation_report import ValidationReport
from moonshine_export.cli.main import app
from moonshine_export.export import alignment_heads
from moonshine_export.export.attention import pipeline
from moonshine_export.export.attention.build import _serialize_tokenizer
from moonshine_export.export.recheck import calibrate_export
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.runtime.decoding import AlignmentHeads
from moonshine_export.runtime.opening import read_runtime_config
from moonshine_export.runtime.targets import find_target, list_clients
from moonshine_export.runtime.text.tokens import Tokens
from moonshine_export.runtime.text.words import make_chunk
from moonshine_export.upstream.tokenizer import SourceTokenizer
from moonshine_export.validate.clients.drivers import DRIVERS, Request, find_node, get_drivers
from moonshine_export.validate.clients.transcripts import ReferenceTranscript, check_client
from moonshine_export.validate.clips import load_validation_audio
from moonshine_export.validate.scoring import compute_boundary_errors, normalize_text
from support.browser import get_page_text, needs_chromium
from support.programs import find_files_with_local_paths, format_failures, read_card_program, run
from support.validation import check_bundle

METADATA_FILES = {
    "LICENSE",
    "NOTICE",
    "README.md",
    "catalog.json",
    "config.json",
    "validation.json",
}
TARGETS = {client: find_target("fast", client=client) for client in list_clients()}
CLIENTS = {driver: client for client in TARGETS for driver in get_drivers(TARGETS[client])}
parametrize_driver = pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    audio = {"clean": load_validation_audio("en")["clean"][:3]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "load_validation_audio", lambda *_: audio)
        options = ExportOptions(out=tmp_path_factory.mktemp("out"))
        outcomes = export_attention("tiny-en", options=options, clients=list(TARGETS))
        for outcome in outcomes:
            assert outcome.passed, outcome.error or format_failures(outcome.verdict)
        yield dict(zip(TARGETS, (outcome.folder for outcome in outcomes), strict=True))


@pytest.fixture(scope="module")
def project(directories, clips):
    """The working directory that the cards assume: the exports, speech.wav and node_modules."""
    directory = directories["onnx"].parent
    write_wav(directory / "speech.wav", clips[0].samples)
    (directory / "node_modules").symlink_to(Path(sys.prefix, "node_modules"))
    return directory


def run_client_check(driver, directory, clips):
    references = [ReferenceTranscript(clip.samples, clip.text) for clip in clips[:2]]
    return check_client(driver, Request(directory, "tiny", 13), ["model"], references, "en")


@pytest.mark.parametrize("client", TARGETS)
def test_an_export_has_its_clients_files_and_was_validated_in_that_client(directories, client):
    directory = directories[client]
    files = {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }
    assert files - {"test_wavs/0.wav"} == {*TARGETS[client].layout.files, *METADATA_FILES}
    assert directory.name == f"tiny-en-{client}" and not find_files_with_local_paths(directory)
    statuses = {check.name: check.status for check in ValidationReport.read(directory).checks}
    drivers = get_drivers(TARGETS[client])
    assert {statuses[f"runs in {driver.name}"] for driver in drivers} == {"passed"}
    assert re.search(r"are \*\*2\d\.\d MB\*\* in\s+all", (directory / "README.md").read_text())


@pytest.mark.parametrize("client", ["moonshine", "sherpa-onnx", "onnx"])
def test_the_cards_python_program_runs(directories, project, clips, client):
    code = read_card_program(directories[client], "python")
    lines = run(code, program=[sys.executable, "-c"], cwd=project).stdout
    assert normalize_text(lines.splitlines()[0]) == normalize_text(clips[0].text)
    assert client != "moonshine" or "('morning', 0." in lines


def test_the_cards_node_program_runs(directories, project, clips):
    (project / "app.mjs").write_text(read_card_program(directories["transformers-js"], "js"))
    assert run("app.mjs", program=[find_node()], cwd=project).stdout.strip() == clips[0].text


@needs_chromium
@pytest.mark.parametrize("client", ["moonshine", "transformers-js"])
def test_the_cards_page_runs(directories, project, clips, client):
    text = get_page_text(project, read_card_program(directories[client], "html"))
    assert normalize_text(text.splitlines()[0]) == normalize_text(clips[0].text)
    assert client != "moonshine" or '"text":"morning"' in text


@pytest.mark.parametrize(
    "driver", get_drivers(TARGETS["moonshine"]), ids=lambda driver: driver.name
)
def test_sdk_word_timestamps_are_equal_under_either_decoder_file_name(
    directories, clips, driver, tmp_path
):
    aligned_clips = [clip for clip in clips if clip.words][:4]
    audio = [tmp_path / f"{index}.wav" for index in range(len(aligned_clips))]
    for path, clip in zip(audio, aligned_clips, strict=True):
        write_wav(path, np.pad(clip.samples, (0, 16000)))
    linked = shutil.copytree(directories["moonshine"], tmp_path / "linked")
    (linked / "decoder_with_attention.ort").symlink_to("decoder_model_merged.ort")
    request = Request(directories["moonshine"], "tiny", 13, word_times=True)
    original, with_symlink = (
        [result["words"] for result in driver.run(variant, audio, 120)]
        for variant in (request, replace(request, folder=linked))
    )
    assert original == with_symlink
    chunks = ([make_chunk(*word) for word in words] for words in original)
    errors = np.concatenate(
        [compute_boundary_errors(c.words, w) for c, w in zip(aligned_clips, chunks, strict=True)]
    )
    assert len(errors) > 30 and np.median(np.abs(errors)) < 0.04


@parametrize_driver
def test_a_truncated_decoder_fails_the_client_check(directories, clips, driver, tmp_path):
    directory = shutil.copytree(directories[CLIENTS[driver]], tmp_path / "copy")
    decoder = directory / TARGETS[CLIENTS[driver]].layout.decoders[0]
    decoder.write_bytes(decoder.read_bytes()[:100_000])
    check = run_client_check(driver, directory, clips)
    assert check.status == "failed" and re.match(f"{driver.name} (failed|crashed)", check.note)
    assert str(tmp_path) not in check.note


@parametrize_driver
def test_a_corrupt_vocabulary_fails_the_client_check(directories, clips, driver, tmp_path):
    directory = shutil.copytree(directories[CLIENTS[driver]], tmp_path / "copy")
    tokens = directory / TARGETS[CLIENTS[driver]].layout.token_files[0]
    if tokens.suffix == ".json":
        tokenizer = json.loads(tokens.read_bytes())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["▁the"], vocabulary["▁of"] = vocabulary["▁of"], vocabulary["▁the"]
        tokens.write_text(json.dumps(tokenizer))
    else:
        pieces = [b"\xe2\x96\x81of" if p.endswith(b"the") else p for p in Tokens(tokens).pieces]
        tokens.write_bytes(_serialize_tokenizer(tokens.name, SourceTokenizer(pieces)))
    check = run_client_check(driver, directory, clips)
    assert check.name == f"runs in {driver.name}" and "words differing is 0.1" in check.note


def test_an_sdk_decoder_with_wrong_or_missing_attention_outputs_fails(
    directories, clips, tiny_reference, tmp_path
):
    directory = shutil.copytree(directories["moonshine"], tmp_path / "copy")
    runtime_config = read_runtime_config(directory)
    runtime_config["client_alignment"]["offset_seconds"] += 0.01
    (directory / "config.json").write_text(json.dumps(runtime_config))
    report = check_bundle(directory, "fast", tiny_reference, "moonshine")
    assert "is not the alignment heads' map" in format_failures(report)

    decoder = load_graph(directory / "decoder_model_merged.ort")
    del decoder.graph.outputs[-6:]
    save_ort(decoder, directory / "decoder_model_merged.ort")
    assert "timestamps for only 0 words" in run_client_check(DRIVERS[0], directory, clips).note


@pytest.mark.parametrize("client", TARGETS)
def test_a_client_export_transcribes_aligns_and_is_inspected(directories, clips, client):
    model = open_export(directories[client])
    assert model.alignment_heads != AlignmentHeads()
    assert transcribe_long(model, clips[0].samples)["text"] == clips[0].text
    chunks = align_text(model, clips[8].samples, clips[8].text)["chunks"]
    assert np.abs(compute_boundary_errors(clips[8].words, chunks)).mean() < 0.05
    inspected = CliRunner().invoke(app, ["inspect", str(directories[client]), "--json"])
    assert set(json.loads(inspected.stdout)["graphs"]) == set(TARGETS[client].layout.graphs)


def test_every_command_uses_the_runtime_config_in_the_catalog(directories, clips, hub, tmp_path):
    directory = shutil.copytree(directories["transformers-js"], tmp_path / "copy")
    client_config = (directory / "config.json").read_bytes()
    rows = (
        {"audio": str(c.path), "text": c.text, "words": [vars(w) for w in c.words]}
        for c in clips[8:14]
    )
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    alignment = calibrate_export(directory, [tmp_path])
    assert evaluate(directory, tmp_path, record=True, limit=1).scores[0].difference == 0
    assert check_export(directory, record=True).passed
    run("publish", directory, "--repo", "team/web", env=hub.env)
    run("download", "team/web", "--out", tmp_path / "again", env=hub.env)
    downloaded = read_runtime_config(tmp_path / "again")
    assert downloaded["alignment"]["calibrated_on"] == alignment.calibrated_on
    assert (directory / "config.json").read_bytes() == client_config and verify(
        tmp_path / "again"
    ) == []

    (directory / "config.json").write_text(
        json.dumps(json.loads(client_config) | {"hidden_size": 416})
    )
    assert "hidden_size 416" in format_failures(check_export(directory).verdict)


def test_an_export_after_calibrate_keeps_the_sdk_decoder_and_its_label(
    directories, clips, tmp_path
):
    directory = shutil.copytree(directories["moonshine"], tmp_path / "attention/tiny-en-moonshine")
    before = read_runtime_config(directory)["client_alignment"]
    rows = (
        {
            "audio": str(clip.path),
            "words": [vars(w) | {"start": w.start + 0.03, "end": w.end + 0.03} for w in clip.words],
        }
        for clip in clips[14:26]
    )
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    calibrate_export(directory, [tmp_path / "manifest.jsonl"])
    with pytest.MonkeyPatch.context() as patch:
        # Selecting again could return the user's heads under the label of the bundled clips.
        patch.setattr(alignment_heads, "select_alignment_heads", None)
        (outcome,) = export_attention(
            "tiny-en", options=ExportOptions(out=tmp_path), clients="moonshine"
        )
    assert outcome.passed, outcome.error
    runtime_config = read_runtime_config(directory)
    assert runtime_config["client_alignment"] == before
    assert before["calibrated_on"] == "synthetic speech"
    assert runtime_config["alignment"]["calibrated_on"] == "the user's aligned speech"
    name = "decoder_model_merged.ort"
    assert (directory / name).read_bytes() == (directories["moonshine"] / name).read_bytes()


def test_bench_compares_the_source_graphs_in_the_exports_client(directories, clips):
    result = run("bench", directories["sherpa-onnx"], "--audio", clips[0].path, "--json")
    report = json.loads(result.stdout)
    (table,) = (table for table in report["tables"] if table["title"].startswith("In each client"))
    assert [row[1] for row in table["rows"]] == ["fast", "parent quantized", "parent float"]
