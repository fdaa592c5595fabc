"""Exporting a fine-tuned checkpoint, and recovering a checkpoint from a source."""

import json
import subprocess

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

from moonshine_export import (
    ExportOptions,
    MoonshineError,
    check_export,
    export_attention,
    open_export,
    recover_model,
    transcribe_long,
)
from moonshine_export.catalog.identity import Overrides, resolve_identity
from moonshine_export.export import recovery
from moonshine_export.runtime.transcript.options import TranscriptionOptions
from moonshine_export.upstream.download import Snapshot
from moonshine_export.upstream.variants import find_variant
from moonshine_export.validate.clips import check_language, describe_audio, load_validation_audio
from support.fine_tunes import CC_BY_NC, save_adapter, write_card
from support.programs import PROGRAM, find_files_with_local_paths, format_failures


def test_lora_of_the_published_model_exports_for_a_non_latin_language(
    small_validation_set, tiny_reference, clips, tmp_path
):
    lora = tmp_path / "lora"
    save_adapter(tiny_reference.model, lora, "UsefulSensors/moonshine-tiny")
    write_card(lora, "language: th")
    (lora / "LICENSE").write_text(CC_BY_NC)
    options = ExportOptions(lora, tmp_path, name="wards")
    (outcome,) = export_attention("base-en", options=options)
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    assert outcome.folder.name == "wards-fast" and not find_files_with_local_paths(outcome.folder)
    card = ModelCard.load(outcome.folder / "README.md")
    assert (card.data.language, card.data.license) == (["th"], "cc-by-nc-4.0")
    assert "the checks ran on English" in card.text and "seconds * 60)" in card.text
    model = open_export(outcome.folder)
    assert (model.language, TranscriptionOptions().get_token_rate(model)) == ("th", 60)
    assert transcribe_long(model, clips[0].samples)["text"] == clips[0].text
    assert check_export(outcome.folder, checkpoint=lora).passed


def test_language_without_bundled_clips_is_validated_on_user_audio(clips):
    audio = load_validation_audio("fr", [clips[20].path])
    assert [len(samples) for samples in audio["noise"]] == [len(clips[20].samples)] * 3
    assert describe_audio(audio, "fr").startswith("1 user clips in 6 conditions")
    assert "on the --audio clips" in check_language(audio, "fr")[0].note
    assert not check_language(audio, "en")


def identify_directory(directory, name):
    snapshot = Snapshot(directory)
    provenance = snapshot.build_provenance([directory / "model.safetensors"])
    identity = resolve_identity(
        find_variant("attention", name, True), provenance, [snapshot], Overrides()
    )
    return identity.variant.languages, identity.license


def test_sigterm_during_recover_leaves_no_file(tiny_source, tmp_path):
    command = [*PROGRAM, "recover", "tiny-en", "-o", tmp_path / "model"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Loading the checkpoint"))
        assert list(tmp_path.rglob("model.safetensors"))
        process.terminate()
    assert process.returncode == 143 and list(tmp_path.iterdir()) == []


def test_recovered_checkpoint_transcribes_in_transformers(
    tiny_source, clips, monkeypatch, tmp_path
):
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    directory = tmp_path / "recovered"
    assert recover_model("tiny-en", directory) < 1e-4
    processor = AutoProcessor.from_pretrained(directory)
    feed = processor(clips[0].samples, sampling_rate=16000, return_tensors="pt")
    tokens = AutoModelForSpeechSeq2Seq.from_pretrained(directory).generate(**feed)
    assert processor.decode(tokens[0], skip_special_tokens=True) == clips[0].text
    assert json.loads((directory / "config.json").read_text())["tie_word_embeddings"]
    assert ModelCard.load(directory / "README.md").data.license == "mit"
    assert identify_directory(directory, "tiny-en") == (("en",), "mit")
    save_file({"trained": torch.ones(1)}, directory / "model.safetensors")
    assert identify_directory(directory, "tiny-de") == (("de",), None)
    card = directory / "README.md"
    card.write_text(card.read_text().replace('license: "mit"', "license: apache-2.0"))
    assert identify_directory(directory, "tiny-en") == (("en",), "apache-2.0")
    with pytest.raises(MoonshineError, match="not empty"):
        recover_model("tiny-en", directory)

    def load_corrupted_model(source, load=recovery.load_model):
        model = load(source)
        torch.nn.init.ones_(model.model.decoder.norm.weight)
        return model

    monkeypatch.setattr(recovery, "load_model", load_corrupted_model)
    with pytest.raises(MoonshineError, match="deviates from the float graphs"):
        recover_model("tiny-en", tmp_path / "wrong")
    assert [path.name for path in tmp_path.iterdir()] == ["recovered"]
