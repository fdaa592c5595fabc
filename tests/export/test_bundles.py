import copy
import hashlib
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from moonshine_export.catalog.catalog import Catalog, read_record
from moonshine_export.catalog.validation_report import ValidationReport
from moonshine_export.catalog.verify import verify, write_catalog
from moonshine_export.cli.main import app
from moonshine_export.export.attention import build, script
from moonshine_export.export.attention.pipeline import export_attention
from moonshine_export.export.finishing import ExportOptions
from moonshine_export.export.graphs.encoder import FRONTEND_PRECISIONS
from moonshine_export.export.recheck import check_export
from moonshine_export.export.recovery import recover_model
from moonshine_export.export.registry import create_build
from moonshine_export.graph.builder import Builder
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.runtime.onnx_engine import OnnxEngine
from moonshine_export.upstream.attention_source import load_model, open_source
from moonshine_export.upstream.variants import ENGLISH_TOKENIZER, find_variant
from moonshine_export.validate.attention.reference import BundleReference
from moonshine_export.validate.clients.drivers import DRIVERS, Request
from moonshine_export.validate.clients.transcripts import ReferenceTranscript, check_client
from support.graphs import randomize_names
from support.programs import find_files_with_local_paths, format_failures, read_code_blocks, run

GRAPH_FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def save_pytorch(model, directory):
    model.save_pretrained(directory)
    return str(directory)


def test_both_profiles_have_the_same_files_and_tensors(bundles):
    expected = {"encoder_model.ort", "decoder_with_attention.ort", "decoder_model_merged.ort"}
    expected |= {"tokens.txt", "tokenizer.bin", "config.json", "test.wav"}
    expected |= {"moonshine_timestamps.py"}
    expected |= {"LICENSE", "NOTICE", "README.md", "validation.json", "catalog.json"}
    for directory in bundles.values():
        assert {path.name for path in directory.iterdir()} - {"__pycache__"} == expected
        assert verify(directory) == []
        assert compute_sha256(directory / "tokenizer.bin").startswith(
            "6884b35fd6377d4c4d32336a0bc152f3"
        )
        assert compute_sha256(directory / "tokens.txt").startswith(
            "2870d843e14c1e187bf1913a521562a6"
        )
        assert "2025 Useful Sensors, Inc. (dba Moonshine AI)" in (directory / "LICENSE").read_text()
    exact, fast = (OnnxEngine(f / "decoder_with_attention.ort") for f in bundles.values())
    assert fast.inputs == exact.inputs
    assert [spec.name for spec in fast.outputs] == [spec.name for spec in exact.outputs]
    assert len(fast.outputs) == 1 + 5 * 6


def test_fast_is_no_larger_than_exact(bundles):
    exact, fast = (sum(p.stat().st_size for p in f.glob("*.ort")) for f in bundles.values())
    assert fast <= exact


def test_rebuild_gives_identical_catalogs_without_local_paths(bundles, out, tmp_path):
    run("attention", "tiny-en", cwd=tmp_path, env={"PYTHONHASHSEED": "7"})
    for directory in bundles.values():
        rebuilt = tmp_path / "out/attention" / directory.name
        assert (rebuilt / "catalog.json").read_text() == (directory / "catalog.json").read_text()
        assert not find_files_with_local_paths(rebuilt)


def test_choices_are_reused_only_by_the_matching_profile(
    small_validation_set, fast_bundle, tmp_path
):
    catalog = json.loads((fast_bundle / "catalog.json").read_text())
    choices = catalog["exports"]["."]["choices"]
    choices["precisions"]["encoder.layers.0.mlp.fc1"] = "float"
    choices["precisions"]["decoder.layers.0.encoder_attn.k_proj+11"] = "float"
    choices["alignment"]["heads"] = [1, 2]
    (tmp_path / "choices.json").write_text(json.dumps(catalog))
    options = ExportOptions(out=tmp_path, choices=tmp_path / "choices.json")
    exact, outcome = export_attention("tiny-en", options=options)
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    assert exact.passed and read_record(exact.folder).choices.alignment.heads != (1, 2)
    assert read_record(outcome.folder).choices == Catalog.read(options.choices).exports["."].choices
    assert (
        "encoder.layers.0.mlp.fc1"
        in load_graph(outcome.folder / "encoder_model.ort").graph.initializers
    )
    initializers = load_graph(outcome.folder / "decoder_with_attention.ort").graph.initializers
    parts = ("k_proj", "k_proj.transposed", "v_proj")
    assert initializers.keys() >= {f"decoder.layers.1.encoder_attn.{part}" for part in parts}


def test_card_example_runs(fast_bundle, clips):
    (example,) = read_code_blocks(fast_bundle / "README.md", "python")
    stdout = run(example, program=[sys.executable, "-B", "-c"], cwd=fast_bundle).stdout
    assert stdout.splitlines()[0] == clips[0].text
    assert "'timestamp'" in stdout


def test_spanish_exports_from_a_hub_with_only_scrambled_graphs(
    local_hub, transient_augmentation, tiny_source, default_quantized_encoder, tmp_path
):
    """The quantized source encoder has a high error against PyTorch, yet exact is committed."""
    hub = local_hub
    quantized = (default_quantized_encoder, tiny_source.source_graphs[1])
    files = {
        f"onnx/merged/base/{precision}/{name}": serialize_model(
            randomize_names(load_graph(path), 1, shuffle=True)
        )
        for precision, pair in (("float", tiny_source.float_graphs), ("quantized", quantized))
        for name, path in zip(GRAPH_FILES, pair, strict=True)
    }
    commit = hub.add("moonshine-ai/moonshine-es", files)
    tokenizer = (tiny_source.source_graphs[0].parents[1] / "tokenizer.json").read_bytes()
    hub.add(ENGLISH_TOKENIZER.repo, {"tokenizer.json": tokenizer}, ENGLISH_TOKENIZER.revision)
    (tmp_path / "license.txt").write_text("License text.")
    options = ExportOptions(out=tmp_path, license=tmp_path / "license.txt")
    assert all(outcome.passed for outcome in export_attention("base-es", options=options))

    for directory in (tmp_path / "attention/base-es", tmp_path / "attention/base-es-fast"):
        assert compute_sha256(directory / "tokenizer.bin").startswith(
            "04670d78994d030185c3dd843c605917"
        )
        assert compute_sha256(directory / "tokens.txt").startswith(
            "c6e35883ba038f70ceea8b4a21cf7974"
        )
        assert (directory / "LICENSE").read_text() == "License text."
        assert (
            "Community License, Copyright © Moonshine AI Ltd." in (directory / "NOTICE").read_text()
        )
        assert "Powered by Moonshine AI" in (directory / "README.md").read_text()
        assert read_record(directory).source.revision == commit
    exact, fast = (
        next(c for c in ValidationReport.read(tmp_path / "attention" / name).checks if c.figures)
        for name in ("base-es", "base-es-fast")
    )
    assert exact.figures["encoder error (quiet with a click)"] > 0.5 and not exact.limits
    assert max(fast.limits.values()) == 0.09
    assert "no ConvInteger for int8" in (tmp_path / "attention/base-es/README.md").read_text()

    recover_model("base-es", tmp_path / "weights", options)
    recovered = open_source(find_variant("attention", "base-en"), tmp_path / "weights")
    assert len(recovered.pieces) == 32000
    (tmp_path / "rebuilt").mkdir()
    reference = BundleReference(recovered, {})
    reference.model = load_model(recovered)
    record = read_record(directory)
    create_build(reference, record.options).write_models(tmp_path / "rebuilt", record)
    assert all(
        compute_sha256(p) == compute_sha256(directory / p.name)
        for p in (tmp_path / "rebuilt").iterdir()
    )
    hub.stop()
    assert open_source(find_variant("attention", "base-es")).provenance.revision == commit


def test_coarsely_quantized_source_fails_a_threshold_on_augmented_audio(
    transient_augmentation, tiny_source, default_quantized_encoder, tmp_path
):
    source = shutil.copytree(tiny_source.source_graphs[0].parent, tmp_path / "source")
    shutil.copyfile(default_quantized_encoder, source / "encoder_model_quantized.onnx")
    command = ("attention", "tiny-en", "--profile", "exact", "--checkpoint", source)
    result = CliRunner().invoke(app, [*map(str, command), "--out", str(tmp_path / "out")])
    assert result.exit_code == 1
    assert re.search(
        r"Encoder output, relative L2 error +[6-9]\d% +50% +FAILED +quiet with a click",
        result.stdout,
    )
    assert "FAILED" in result.stdout.split("\n")[1] and "Try it" not in result.stdout
    assert "1.23.2 has no ConvInteger for int8" in result.stderr
    assert not (tmp_path / "out/attention/tiny-en").exists()


def test_http_403_error_names_the_repository_and_the_workaround(hub, tmp_path):
    hub.faults.append(["moonshine-es", 403, 99])
    message = run("attention", "base-es", "--out", tmp_path / "out", env=hub.env, status=1).stderr
    assert all(part in message for part in ("moonshine-ai/moonshine-es", "403", "CHECKPOINT="))
    assert not (tmp_path / "out").exists()


def test_outlier_channels_in_a_pytorch_only_checkpoint_need_no_float_fallback(
    small_validation_set, tiny_reference, tmp_path, caplog
):
    model, factors = copy.deepcopy(tiny_reference.model), torch.ones(288)
    factors[[3, 77, 200]] = 200
    encoder, decoder = model.model.encoder, model.model.decoder
    encoder.groupnorm.weight *= factors
    encoder.groupnorm.bias *= factors
    encoder.conv2.weight /= factors[:, None]
    encoder.layer_norm.weight *= factors
    for layer in [*encoder.layers, *decoder.layers]:
        layer.input_layernorm.weight *= factors
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.weight /= factors
        layer.self_attn.v_proj.weight *= factors[:, None]
        layer.self_attn.o_proj.weight /= factors
    for layer in decoder.layers:
        layer.encoder_attn.k_proj.weight /= factors
        layer.encoder_attn.v_proj.weight /= factors

    options = ExportOptions(checkpoint=save_pytorch(model, tmp_path / "fine tune"), out=tmp_path)
    with caplog.at_level("INFO", "moonshine_export"):
        (outcome,) = export_attention("tiny-en", options=options)
    assert outcome.passed, format_failures(outcome.verdict)
    assert "Building only fast" in caplog.text
    assert read_record(outcome.folder).choices.precisions == FRONTEND_PRECISIONS
    assert "fine tune" not in (outcome.folder / "catalog.json").read_text()
    assert "--checkpoint" in run("check", outcome.folder, status=1).stderr


def test_sensitive_matmul_falls_back_to_float(
    small_validation_set, tiny_source, monkeypatch, tmp_path
):
    # A per-tensor activation scale makes conv3 exceed the error threshold.
    monkeypatch.setitem(FRONTEND_PRECISIONS, "encoder.conv3", "int8")
    (outcome,) = export_attention("tiny-en", ["fast"], ExportOptions(out=tmp_path))
    assert outcome.passed, format_failures(outcome.verdict)
    precisions = read_record(outcome.folder).choices.precisions
    assert precisions["encoder.conv3"] == "float"
    assert len(precisions) < 8


def test_exact_is_committed_when_the_weights_cannot_be_recovered(
    small_validation_set, tiny_source, tmp_path
):
    source = tmp_path / "source"
    shutil.copytree(tiny_source.source_graphs[0].parent, source)
    encoder = load_graph(source / GRAPH_FILES[0])
    op, old = Builder(encoder), encoder.graph.outputs[0]
    new = op.Add(old, np.zeros(288, np.float32))
    old.name, new.name, new.type = "inner", old.name, old.type
    encoder.graph.outputs[0] = new
    (source / GRAPH_FILES[0]).write_bytes(serialize_model(encoder))

    exact, fast = export_attention("tiny-en", options=ExportOptions(str(source), tmp_path))
    assert exact.passed
    assert any(
        "PyTorch not run" in check.note for check in ValidationReport.read(exact.folder).checks
    )
    assert "unexpected" in fast.error
    assert not fast.folder.exists()


def test_directory_of_ort_files_can_be_the_source(
    small_validation_set, bundles, tiny_reference, tmp_path
):
    (source := tmp_path / "source").mkdir()
    for name in ("encoder_model.ort", "decoder_model_merged.ort", "tokenizer.bin"):
        shutil.copy(bundles["exact"] / name, source)
    weights = save_pytorch(tiny_reference.model, tmp_path / "weights")
    (outcome,) = export_attention(
        "tiny-en", ["exact"], ExportOptions(str(source), tmp_path), weights
    )
    assert {check.status for check in outcome.verdict.checks} == {"passed"}


def test_failed_validation_keeps_the_previous_export(
    small_validation_set, bundle_copy, monkeypatch, tmp_path
):
    (tmp_path / "attention").mkdir()
    previous = bundle_copy.rename(tmp_path / "attention" / bundle_copy.name)
    monkeypatch.setattr(build, "build_tokens_txt", lambda pieces: b"QQ== 0\nQg== 1\nQw== 2\n")
    (outcome,) = export_attention("tiny-en", ["fast"], ExportOptions(out=tmp_path))
    assert "tokens.txt differs" in format_failures(outcome.verdict)
    assert verify(previous) == []


def test_check_writes_nothing_and_detects_a_modified_file(bundle_copy):
    before = compute_sha256(bundle_copy / "catalog.json")
    (bundle_copy / "NOTICE").write_text("gone")
    (outcome,) = json.loads(run("check", bundle_copy, "--json", status=1).stdout)
    failed = [check for check in outcome["validation"]["checks"] if check["status"] != "passed"]
    assert [check["note"] for check in failed] == ["changed: NOTICE"]
    assert compute_sha256(bundle_copy / "catalog.json") == before


@pytest.mark.parametrize("version", ["released", "later"])
def test_check_record_updates_only_an_unedited_script(
    small_validation_set, bundle_copy, monkeypatch, version
):
    path = bundle_copy / "moonshine_timestamps.py"
    current, model_digest = path.read_text(), compute_sha256(bundle_copy / "encoder_model.ort")
    with monkeypatch.context() as patch:
        patch.setattr(script, "_HEADER", "# An earlier version")
        stored = script.assemble_script() if version == "later" else "print('0.2.0')\n"
    path.write_text(stored)
    monkeypatch.setattr(
        script, "_RELEASED_DIGESTS", [compute_sha256(path)] * (version == "released")
    )
    for edited in (stored.replace("print", "log", 1), stored + "# mine\n"):
        path.write_text(edited)
        script.update_script(path)
        assert path.read_text() == edited
    path.write_text(stored)
    write_catalog(bundle_copy)
    assert check_export(bundle_copy, record=True).passed
    assert path.read_text() == current and verify(bundle_copy) == []
    assert compute_sha256(bundle_copy / "encoder_model.ort") == model_digest


def test_selected_heads_outperform_all_heads_and_user_alignment_survives_reexport(
    small_validation_set, bundle_copy, clips, tmp_path
):
    errors = json.loads((bundle_copy / "config.json").read_text())["alignment"]["held_out_error_ms"]
    assert errors["chosen"] < errors["all heads"]
    delayed = [
        {
            "audio": str(c.path),
            "words": [
                {"text": w.text, "start": w.start + 0.06, "end": w.end + 0.06} for w in c.words
            ],
        }
        for c in clips[8:20]
    ]
    (tmp_path / "delayed.jsonl").write_text("\n".join(map(json.dumps, delayed)))
    (tmp_path / "attention").mkdir()
    directory = bundle_copy.rename(tmp_path / "attention" / bundle_copy.name)
    alignment = json.loads(
        run("calibrate", directory, "--audio", tmp_path / "delayed.jsonl", "--json").stdout
    )
    assert alignment["held_out_error_ms"]["chosen"] < alignment["held_out_error_ms"]["previous"]
    assert verify(directory) == []
    export_attention("tiny-en", ["fast"], ExportOptions(out=tmp_path))
    assert json.loads((directory / "config.json").read_text())["alignment"] == alignment


@pytest.mark.parametrize("profile", ["exact", "fast"])
@pytest.mark.parametrize("name", ["moonshine-voice", "sherpa-onnx"])
def test_native_clients_match_the_reference_transcript(bundles, profile, name, clips):
    (driver,) = (driver for driver in DRIVERS if driver.name == name)
    references = [ReferenceTranscript(clips[0].samples, clips[0].text)]
    check = check_client(driver, Request(bundles[profile], "tiny", 13), ["model"], references, "en")
    assert (check.status, check.figures["words differing"]) == ("passed", 0), check.note
