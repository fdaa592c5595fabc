"""Loading checkpoints in the layouts that trainers write."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.upstream.attention_source import load_model, open_source
from moonshine_export.upstream.metadata import read_metadata
from moonshine_export.upstream.streaming_source import open_streaming_source
from moonshine_export.upstream.variants import find_variant
from support.fine_tunes import compute_logits, save_adapter

STREAMING = find_variant("streaming", "tiny-en")
TINY = find_variant("attention", "tiny-en")


@pytest.mark.parametrize(
    "settings",
    [
        {"task_type": None, "use_dora": True},
        {"target_modules": ["proj_out", "fc1"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "proj_out"], "added_tokens": 2},
        {"added_tokens": 2},
    ],
)
def test_merged_adapter_matches_the_unmerged_logits(checkpoint, clips, tmp_path, settings):
    base = open_streaming_source(STREAMING, checkpoint)
    attached = save_adapter(base.model, tmp_path, checkpoint, **settings)
    if "added_tokens" in settings:
        with pytest.raises(MoonshineError, match="adds tokens, but has no tokenizer"):
            open_streaming_source(STREAMING, tmp_path)
        base.tokenizer.backend.add_tokens(["Kubernetes", "stent"])
        base.tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    merged = open_streaming_source(STREAMING, tmp_path)
    actual, expected = (compute_logits(model, clips[0]) for model in (merged.model, attached))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    base_logits = compute_logits(base.model, clips[0])
    assert (actual[..., : base_logits.shape[-1]] - base_logits).abs().max() > 1e-3
    assert len(merged.pieces) == actual.shape[-1]
    assert not merged.provenance.is_same_source(base.provenance)


@pytest.mark.parametrize(
    ("module", "name", "task_type"),
    [
        ("", "clinic", None),
        ("model", "default", None),
        ("model", "default", "FEATURE_EXTRACTION"),
        ("model.decoder", "default", None),
    ],
)
def test_named_or_submodule_adapter_is_merged(checkpoint, clips, tmp_path, module, name, task_type):
    import peft

    model = open_streaming_source(STREAMING, checkpoint).model
    base_logits = compute_logits(model, clips[0])
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model.get_submodule(module), config, adapter_name=name)
    adapted.peft_config[name].base_model_name_or_path = str(checkpoint)
    adapted.peft_config[name].task_type = task_type
    adapted.save_pretrained(tmp_path)
    actual = compute_logits(open_streaming_source(STREAMING, tmp_path).model, clips[0])
    torch.testing.assert_close(actual, compute_logits(model.eval(), clips[0]), atol=1e-3, rtol=0)
    assert (actual - base_logits).abs().max() > 1e-2


def test_error_lists_multiple_named_adapters(tmp_path):
    for name in ("clinic", "court", "checkpoint-5"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").touch()
    with pytest.raises(MoonshineError, match=r"contains the adapters clinic, court\."):
        open_source(TINY, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [("^", "_orig_mod."), (r"\.decoder\.", ".decoder._orig_mod."), ("^", "module._orig_mod.")],
)
def test_training_wrapper_prefixes_are_removed(checkpoint, clips, tmp_path, old, new):
    path = shutil.copytree(checkpoint, tmp_path / "compiled") / "model.safetensors"
    save_file({re.sub(old, new, k): v.clone() for k, v in load_file(path).items()}, path)
    models = (open_streaming_source(STREAMING, d).model for d in (path.parent, checkpoint))
    assert torch.equal(*(compute_logits(model, clips[0]) for model in models))


def test_unmerged_peft_state_dict_is_rejected(checkpoint, tmp_path):
    model = open_streaming_source(STREAMING, checkpoint).model
    state = save_adapter(model, tmp_path / "lora", checkpoint).state_dict()
    save_file({k: v.clone() for k, v in state.items()}, tmp_path / "model.safetensors")
    with pytest.raises(MoonshineError, match=r"unmerged PEFT model.*merge_and_unload"):
        open_streaming_source(STREAMING, tmp_path)


def test_adapter_with_missing_or_unexpected_weights_is_rejected(checkpoint, tmp_path):
    save_adapter(open_streaming_source(STREAMING, checkpoint).model, tmp_path, checkpoint)
    path = tmp_path / "adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name, first = next(iter(weights.items()))
    incomplete = {key: value for key, value in weights.items() if key != name}
    for mismatched in (incomplete, weights | {name.replace("layers.0", "layers.9"): first.clone()}):
        save_file(mismatched, path)
        with pytest.raises(MoonshineError, match="does not match its base"):
            open_streaming_source(STREAMING, tmp_path)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("", "an unspecified model"),
        ("/nonexistent/model", "base_model_name_or_path"),
        (".", "not a full model"),
        ("moonshine-ai/moonshine-streaming-tiny", "`streaming` command"),
    ],
)
def test_adapter_without_a_valid_base_is_rejected(tmp_path, monkeypatch, base, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(MoonshineError, match=message):
        open_source(TINY, tmp_path)


def test_error_lists_the_checkpoints_of_a_trainer_directory(tmp_path):
    for step in (1000, 500):
        (tmp_path / f"checkpoint-{step}").mkdir()
    for open_function in (open_source, open_streaming_source):
        with pytest.raises(MoonshineError, match="checkpoint-500, checkpoint-1000"):
            open_function(TINY, tmp_path)


def test_moonshine_voice_subdirectory_loads_without_a_bos_id(checkpoint, tmp_path):
    subdirectory = shutil.copytree(checkpoint, tmp_path / "adapted")
    config = json.loads((subdirectory / "config.json").read_text())
    (subdirectory / "config.json").write_text(json.dumps(config | {"decoder_start_token_id": None}))
    (tmp_path / "adapter.safetensors").touch()
    (tmp_path / "summary.json").write_text('{"model": "moonshine-ai/moonshine-streaming-tiny"}')
    source = open_streaming_source(STREAMING, tmp_path)
    assert source.model.config.decoder_start_token_id == 1
    assert read_metadata(source.snapshots[0]).base_model.endswith("streaming-tiny")


def test_unmerged_graphs_supply_weights_but_not_the_exact_profile(tiny_reference, clips, tmp_path):
    from moonshine_export import ExportOptions, export_attention
    from moonshine_export.graph.onnx_file import serialize_model
    from moonshine_export.graph.ort_file import load_graph
    from moonshine_export.validate.attention.reference import verify_float_graphs
    from support.graphs import extract_prefill_graph

    encoder, decoder = tiny_reference.source.float_graphs
    shutil.copyfile(encoder, tmp_path / encoder.name)
    prefill = extract_prefill_graph(load_graph(decoder))
    (tmp_path / "decoder_model.onnx").write_bytes(serialize_model(prefill))
    source = open_source(TINY, tmp_path)
    models = (load_model(source), tiny_reference.model)
    assert torch.equal(*(compute_logits(model, clips[0]) for model in models))
    assert verify_float_graphs(source, tiny_reference.pytorch["clean"][0]) < 1e-4
    with pytest.raises(MoonshineError, match=r"has no decoder_model_merged\.onnx"):
        export_attention("tiny-en", ["exact"], ExportOptions(tmp_path, tmp_path / "out"))
