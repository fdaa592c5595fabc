"""Exports that many tests share. Bundles come from the real English Tiny checkpoint."""

import gc
import os
import shutil

# Two workers share the cores, and idle threads of one would spin on the other's.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from moonshine_export import ExportOptions
from moonshine_export.upstream.variants import find_variant
from support.mock_hub import MockHub
from support.programs import format_failures
from support.trained_model import get_checkpoint_directory, get_trained_checkpoint

# The converters make millions of objects, and each full collection traverses all live ones.
gc.set_threshold(100_000, 20, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Each group's tests go to one worker, so that its exports are built once.
GROUPS = {
    "bundles": {"bundles", "tiny_source"},
    "streaming": {"export", "anira_export", "fast_export", "int8_export", "int8_xnnpack_export"},
    "sdk": {"sdk_export"},
}
SLOW_FIXTURES = {"checkpoint", "small_random_weights"}.union(*GROUPS.values())


def pytest_report_header():
    if not get_checkpoint_directory().is_dir():
        return (
            "The first streaming test trains a small model, for about half a minute. "
            f"It is cached in {get_checkpoint_directory().parent}."
        )
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        groups = [group for group, fixtures in GROUPS.items() if fixtures & set(item.fixturenames)]
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.real_export)
        if groups:
            item.add_marker(pytest.mark.xdist_group(groups[0]))


def require_passed(outcome):
    assert outcome.passed, outcome.error or format_failures(outcome.verdict)
    return outcome.folder


@pytest.fixture(scope="session")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="session")
def tiny_source():
    from moonshine_export.upstream.attention_source import open_source

    return open_source(find_variant("attention", "tiny-en"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_source, clips):
    """Two clean clips are enough to detect an injected fault."""
    from moonshine_export.validate.attention.reference import BundleReference

    reference = BundleReference(tiny_source, {"clean": [clip.samples for clip in clips[:2]]})
    reference.load_pytorch()
    return reference


@pytest.fixture(scope="session")
def default_quantized_encoder(tiny_source, tmp_path_factory):
    """Quantized with ONNX Runtime's defaults, which give the convolutions a large error."""
    from onnxruntime.quantization import quantize_dynamic

    directory = tmp_path_factory.mktemp("coarse")
    shutil.copyfile(tiny_source.float_graphs[0], directory / "float.onnx")
    quantize_dynamic(directory / "float.onnx", directory / "coarse.onnx")
    return directory / "coarse.onnx"


@pytest.fixture(scope="session")
def bundles(out):
    from moonshine_export import export_attention
    from moonshine_export.catalog.schema import PROFILES

    outcomes = export_attention("tiny-en", options=ExportOptions(out=out))
    return dict(zip(PROFILES, map(require_passed, outcomes), strict=True))


@pytest.fixture(scope="session")
def fast_bundle(bundles):
    return bundles["fast"]


@pytest.fixture(scope="session")
def model(fast_bundle):
    from moonshine_export.runtime.attention.model import MoonshineAttention

    return MoonshineAttention(fast_bundle)


@pytest.fixture
def bundle_copy(fast_bundle, tmp_path):
    return shutil.copytree(fast_bundle, tmp_path / "copy" / fast_bundle.name)


@pytest.fixture(scope="session")
def clips():
    from moonshine_export.validate.clips import load_bundled_clips

    return load_bundled_clips("en")


@pytest.fixture(scope="session")
def checkpoint():
    return get_trained_checkpoint()


def _export_streaming(checkpoint, out, **settings):
    from moonshine_export import export_streaming

    options = ExportOptions(checkpoint=checkpoint, out=out)
    return require_passed(export_streaming("tiny-en", options=options, **settings))


@pytest.fixture(scope="session")
def anira_export(checkpoint, out):
    return _export_streaming(checkpoint, out)


@pytest.fixture(scope="session")
def fast_export(checkpoint, out):
    return _export_streaming(checkpoint, out, contract="fast")


@pytest.fixture(scope="session")
def int8_export(checkpoint, out):
    return _export_streaming(checkpoint, out, formats="onnx", int8=True)


@pytest.fixture(scope="session")
def sdk_export(checkpoint, out):
    """The client checks run only in `make test-clients`."""
    from moonshine_export.validate.streaming import sdk_check

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdk_check, "get_drivers", lambda _: [])
        return _export_streaming(checkpoint, out, client="moonshine")


@pytest.fixture(scope="session")
def int8_xnnpack_export(checkpoint, tmp_path_factory):
    """It has only the largest decoder bucket, so a test that uses it needs `single_bucket`."""
    from moonshine_export.runtime.streaming import contract

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contract, "FAST_BUCKETS", contract.FAST_BUCKETS[-1:])
        return _export_streaming(
            checkpoint, tmp_path_factory.mktemp("one"), formats="xnnpack", int8=True
        )


@pytest.fixture
def export(request, checkpoint):
    """The streaming export that a test's parameter names."""
    return request.getfixturevalue(f"{request.param}_export")


@pytest.fixture(scope="module")
def small_random_weights():
    """Shrink random-weight models: 5 encoder, 4 decoder layers, unequal hidden sizes, adapter."""
    from moonshine_export.upstream import stand_in
    from moonshine_export.upstream import streaming_source as source

    def build_config(variant):
        config = stand_in.build_stand_in_config(variant)
        config.num_hidden_layers = 4
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stand_in.SIZES, "tiny", stand_in.StandInDimensions(40, 32, 5, 2, 16, 0.5))
        patch.setattr(source, "build_stand_in_config", build_config)
        yield


@pytest.fixture
def small_validation_set(monkeypatch, clips):
    """Validate and select alignment heads on a few clips, for tests of the surrounding code."""
    from moonshine_export.export import alignment_heads
    from moonshine_export.export.attention import pipeline
    from moonshine_export.validate.clips import load_validation_audio

    audio = {"clean": load_validation_audio("en")["clean"][:3]}
    monkeypatch.setattr(pipeline, "load_validation_audio", lambda *_: audio)
    monkeypatch.setattr(alignment_heads, "load_bundled_clips", lambda _: clips[8:14])
    return audio


@pytest.fixture
def transient_augmentation(small_validation_set):
    from moonshine_export.validate.clips import load_validation_audio

    small_validation_set["quiet with a click"] = load_validation_audio("en")["quiet with a click"]


@pytest.fixture
def single_bucket(monkeypatch):
    """Each decoder bucket takes seconds to lower, and all are quantized identically."""
    from moonshine_export.runtime.streaming import contract

    monkeypatch.setattr(contract, "FAST_BUCKETS", contract.FAST_BUCKETS[-1:])


@pytest.fixture
def stub_bundle(tmp_path):
    from support.small_exports import write_stub_bundle

    return write_stub_bundle(tmp_path / "local")


@pytest.fixture
def hub(tmp_path):
    server = MockHub(tmp_path / "hub-home")
    yield server
    server.stop()


@pytest.fixture
def local_hub(hub, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_TOKEN", hub.env["HF_TOKEN"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        hub.url + "/{repo_id}/resolve/{revision}/{filename}",
    )
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
        monkeypatch.setattr(constants, name, str(tmp_path / name))
    return hub
