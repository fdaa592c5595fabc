import hashlib

import onnx_ir as ir
import pytest
import torch

from moonshine_export.catalog import licenses
from moonshine_export.export.splicing import splice_file
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.upstream import moonshine_graphs, stand_in
from moonshine_export.upstream.attention_source import open_source
from moonshine_export.upstream.download import Snapshot
from moonshine_export.upstream.graph_weights import RecoveryError, recover_weights
from moonshine_export.upstream.provenance import Provenance
from moonshine_export.upstream.variants import COMMUNITY, Source, find_variant
from moonshine_export.upstream.weights import build_model
from support.graphs import build_flat_decoder
from support.trained_model import train_bpe_tokenizer


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_model_dimensions_are_recovered_by_data_flow(tiny_source):
    config = recover_weights(*tiny_source.float_graphs).config
    keys = (
        "hidden_size",
        "intermediate_size",
        "encoder_num_hidden_layers",
        "decoder_num_attention_heads",
    )
    assert [config[name] for name in keys] == [288, 1152, 6, 8]
    assert int(36 * config["rope_parameters"]["partial_rotary_factor"]) == 32
    assert config["rope_parameters"]["rope_theta"] == 10000


def test_error_names_the_missing_weight(tiny_source, tmp_path):
    encoder = load_graph(tiny_source.float_graphs[0])
    bias = encoder.graph.initializers["layers.2.mlp.fc2.bias"]
    bias.const_value = ir.tensor(bias.const_value.numpy()[:1], name=bias.name)
    (tmp_path / "encoder.onnx").write_bytes(serialize_model(encoder))
    with pytest.raises(RecoveryError, match=r"layers\.2\.mlp\.fc2\.bias"):
        recover_weights(tmp_path / "encoder.onnx", tiny_source.float_graphs[1])


def test_error_names_the_unexpected_weight(tiny_reference):
    model = tiny_reference.model
    with pytest.raises(MoonshineError, match="lora_A is unexpected"):
        build_model(type(model), model.config, model.state_dict() | {"lora_A": [1.0]}, "it")


def test_file_with_a_mismatched_digest_is_rejected(tmp_path):
    (tmp_path / "a").write_text("other")
    snapshot = Snapshot(tmp_path, Source("o/n", None, {"a": compute_sha256(b"it")}))
    with pytest.raises(MoonshineError, match="pinned SHA256"):
        snapshot.build_provenance([tmp_path / "a"])


def test_community_license_is_fetched_verified_and_cached(local_hub, monkeypatch):
    monkeypatch.setattr(licenses, "COMMUNITY_URL", f"{local_hub.url}/LICENSE")
    monkeypatch.setattr(licenses, "COMMUNITY_SHA256", compute_sha256(b"license"))
    with pytest.raises(MoonshineError, match=r"Cannot download.*--license"):
        licenses.load_moonshine_license(COMMUNITY, "Pass --license.")
    local_hub.plain_files["/LICENSE"] = b"other license"
    with pytest.raises(MoonshineError, match="pinned SHA256"):
        licenses.load_moonshine_license(COMMUNITY, "Pass --license.")
    local_hub.plain_files["/LICENSE"] = b"license"
    assert licenses.load_moonshine_license(COMMUNITY, "Pass --license.") == b"license"
    local_hub.plain_files.clear()
    assert licenses.load_moonshine_license(COMMUNITY, "Pass --license.") == b"license"


@pytest.mark.parametrize("name", ["tiny-en", "small-de"])
def test_published_graphs_are_copied_only_if_their_digests_match(
    local_hub, monkeypatch, tmp_path, name
):
    variant = find_variant("streaming", name)
    repo, revision = moonshine_graphs.ASSETS
    local_hub.add(
        repo, {"model/tiny-streaming-en/quantized_26_08_21/encoder.ort": b"graph"}, revision
    )
    local_hub.plain_files["/model/small-streaming-de/quantized_26_08_24/encoder.ort"] = b"graph"
    monkeypatch.setattr(moonshine_graphs, "CDN", local_hub.url)
    monkeypatch.setitem(moonshine_graphs.SHA256, name, {"encoder.ort": compute_sha256(b"another")})
    with pytest.raises(MoonshineError, match="pinned SHA256"):
        moonshine_graphs.copy_published_graphs(variant, tmp_path / "upstream")
    monkeypatch.setitem(moonshine_graphs.SHA256, name, {"encoder.ort": compute_sha256(b"graph")})
    moonshine_graphs.copy_published_graphs(variant, tmp_path / "upstream")
    assert (tmp_path / "upstream/encoder.ort").read_bytes() == b"graph"


@pytest.mark.parametrize(
    ("variant_name", "parameter_count"),
    [("tiny-en", 44054721), ("small-de", 112872249), ("medium-en", 265898113)],
)
def test_stand_ins_have_the_published_parameter_count(variant_name, parameter_count):
    from transformers import MoonshineStreamingForConditionalGeneration

    config = stand_in.build_stand_in_config(find_variant("streaming", variant_name))
    with torch.device("meta"):
        model = MoonshineStreamingForConditionalGeneration(config)
    assert sum(weight.numel() for weight in model.parameters()) == parameter_count


def test_external_data_is_downloaded_and_read_through_cache_symlinks(local_hub, tmp_path):
    files = {}
    for name in ("encoder_model", "decoder_model_merged"):
        path = tmp_path / f"{name}.onnx"
        ir.save(
            build_flat_decoder(), path, external_data=f"{name}.onnx_data", size_threshold_bytes=64
        )
        files |= {f"onnx/{file.name}": file.read_bytes() for file in tmp_path.glob(f"{name}.*")}
    local_hub.add(
        "team/graphs", files | {"tokenizer.json": train_bpe_tokenizer().to_str().encode()}
    )
    source = open_source(find_variant("attention", "tiny-en"), "team/graphs")
    assert source.provenance.files.keys() == files.keys()

    # Xet downloads share one blob store, in directories named by hash.
    decoder = source.float_graphs[1]
    for index, link in enumerate(decoder.parent.glob("decoder*")):
        (blob_directory := decoder.parents[4] / f"blobs/0{index}").mkdir(parents=True)
        (blob_directory / "hash").write_bytes(link.read_bytes())
        link.unlink()
        link.symlink_to(blob_directory / "hash")
    assert len(splice_file(decoder, tmp_path / "spliced.onnx").added) == 2


def test_external_data_distinguishes_sources_unless_a_record_omits_it():
    graph = {"model.onnx": "a"}
    first, second = (Provenance(files=graph | {"model.onnx_data": data}) for data in "bc")
    assert not first.is_same_source(second)
    assert first.is_same_source(Provenance(files=graph))
