import errno
import json
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.catalog import staging
from moonshine_export.catalog.card import escape_markdown
from moonshine_export.catalog.catalog import Catalog, Entry, list_files
from moonshine_export.catalog.staging import stage_directory
from moonshine_export.catalog.verify import verify, write_catalog
from moonshine_export.runtime.errors import MoonshineError, describe_error
from moonshine_export.runtime.files import read_json
from support.programs import flip_byte, run
from support.small_exports import create_stub_record, write_stub_bundle, write_stub_streaming
from support.validation import is_contained

WRITER_SCRIPT = """
import sys
from pathlib import Path
from moonshine_export.catalog.staging import stage_directory
from moonshine_export.catalog.schema import BuildOptions, Record
from moonshine_export.catalog.verify import write_catalog
from moonshine_export.upstream.provenance import Provenance
record = Record("attention", "tiny-en", "MIT", Provenance(), BuildOptions("fast"))
print(flush=True)
for iteration in range(int(sys.argv[2])):
    with stage_directory(Path(sys.argv[1]), False, lambda _: None) as staging:
        for index in range(5):
            (staging.directory / f"part{index}").write_text(f"{iteration}" * 50000)
        write_catalog(staging.directory, record)
        staging.commit()
"""


def list_problems(directory):
    return list(map(str, verify(directory)))


def test_verify_reports_changed_missing_and_unlisted_files(stub_bundle):
    flip_byte(stub_bundle / "encoder_model.ort")
    (stub_bundle / "NOTICE").unlink()
    for name in ("notes.txt", ".DS_Store", ".gitattributes"):
        (stub_bundle / name).touch()
    lines = run("catalog", "verify", stub_bundle, status=1).stdout.splitlines()
    assert lines[:-1] == ["missing: NOTICE", "changed: encoder_model.ort", "unlisted: notes.txt"]


def test_verify_detects_a_flipped_byte_in_any_file(stub_bundle):
    for name in list_files(stub_bundle):
        flip_byte(stub_bundle / name)
        assert list_problems(stub_bundle) == [f"changed: {name}"]
        flip_byte(stub_bundle / name)


def test_catalog_write_rejects_a_modified_or_added_model(stub_bundle):
    (stub_bundle / "README.md").write_text("Mine.")
    run("catalog", "write", stub_bundle)
    assert list_problems(stub_bundle) == []
    shutil.copy(stub_bundle / "encoder_model.ort", stub_bundle / "extra.ort")
    result = run("catalog", "write", stub_bundle, "--include", "extra.ort", status=1)
    assert "extra.ort is not a file that passed" in result.stderr
    (stub_bundle / "extra.ort").unlink()
    flip_byte(stub_bundle / "encoder_model.ort")
    result = run("catalog", "write", stub_bundle, status=1)
    assert "encoder_model.ort is not a file that passed" in result.stderr


def test_one_catalog_covers_a_directory_of_exports(tmp_path):
    for profile in ("exact", "fast"):
        write_stub_bundle(tmp_path, profile)
    assert sorted(write_catalog(tmp_path).exports) == ["tiny-en", "tiny-en-fast"]
    flip_byte(tmp_path / "tiny-en/tokens.txt")
    assert list_problems(tmp_path) == ["changed: tiny-en/tokens.txt"]


def write_anira_catalog(directory, path):
    entry = {"path": path, "size": 1, "engines": ["onnxruntime"]}
    entry["sha256"] = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
    content = {"repo": "o/n", "revision": "0" * 40, "license": "MIT", "files": [entry]}
    (directory / "moonshine-streaming.catalog.json").write_text(json.dumps(content))


def test_verify_reads_the_anira_catalog_format(tmp_path):
    write_anira_catalog(tmp_path, "encoder.onnx")
    (tmp_path / "encoder.onnx").write_text("a")
    assert list_problems(tmp_path) == []


@pytest.mark.parametrize("path", ["../a", "/etc/hostname", "x/../../a", "C:\\a", "", ".git/config"])
def test_path_traversal_is_rejected(tmp_path, path):
    write_anira_catalog(tmp_path, path)
    with pytest.raises(MoonshineError, match="not a normalized path"):
        verify(tmp_path)


def test_a_symlink_out_of_the_directory_is_reported(tmp_path):
    (directory := tmp_path / "export").mkdir()
    (tmp_path / "a").write_text("a")
    (directory / "link").symlink_to(tmp_path / "a")
    write_anira_catalog(directory, "link")
    assert list_problems(directory) == ["outside the folder: link"]


def test_a_newer_format_version_is_rejected_with_an_update_hint(tmp_path):
    (tmp_path / "catalog.json").write_text('{"format_version": 2, "files": []}')
    assert "Update" in run("catalog", "verify", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "x"}, "Expected `object`, got `str`.*source"),
        ({"choices": {"precisions": {"head": "int4"}}}, "'int4'"),
        ({"choices": {"alignment": {"heads": "all"}}}, "alignment.heads"),
        ({"options": {"contract": "fast"}}, "not those of the job attention"),
        ({"variant": "../other"}, "is not a name of"),
    ],
)
def test_an_invalid_record_is_rejected_with_its_cause(stub_bundle, change, message):
    content = json.loads((stub_bundle / "catalog.json").read_text())
    content["exports"]["."] |= change
    (stub_bundle / "catalog.json").write_text(json.dumps(content))
    with pytest.raises(MoonshineError, match=message):
        verify(stub_bundle)


@given(st.data())
def test_a_fuzzed_catalog_round_trips_or_raises_moonshine_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "catalog.json"
    content = node = Catalog([Entry("a", 1, "0" * 64)], {".": create_stub_record()}).to_json()
    while True:
        key = data.draw(st.sampled_from(list(node) if type(node) is dict else range(len(node))))
        if type(node[key]) not in (dict, list) or not node[key] or data.draw(st.booleans()):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, 1, -1.5, "x", "", [], {}, [1], {"a": 1}, True]))
    path.write_text(json.dumps(content))
    try:
        catalog = Catalog.read(path)
    except MoonshineError as error:
        assert "catalog.json" in str(error)
    else:
        catalog.write(path)
        assert Catalog.read(path) == catalog


def test_version_1_records_round_trip(tmp_path):
    path = Path(__file__).with_name("version-1.catalog.json")
    catalog = Catalog.read(path)
    assert [record.directory_name for record in catalog.exports.values()] == list(catalog.exports)
    catalog.write(tmp_path / "rewritten.json")
    assert is_contained(read_json(path), read_json(tmp_path / "rewritten.json"))


def test_escape_markdown_escapes_markdown_and_html():
    assert escape_markdown("<b>a|b</b>\n[x](y) _z_ a_b") == r"&lt;b>a\|b&lt;/b> \[x\](y) \_z\_ a_b"


def start_writer(destination, write_count, **options):
    process = subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT, destination, str(write_count)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        **options,
    )
    process.stdout.readline()
    process.stdout.close()
    return process


def assert_consistent(destination):
    assert list_problems(destination) == []
    assert len({path.read_text() for path in destination.glob("part*")}) == 1


def test_a_killed_writer_leaves_a_consistent_export_and_the_next_run_cleans_up(tmp_path):
    destination, rng = tmp_path / "export", random.Random(0)
    assert start_writer(destination, 1).wait() == 0
    for _ in range(20):
        process = start_writer(destination, 10**6)
        time.sleep(rng.uniform(0, 0.06))
        process.kill()
        process.wait()
        assert_consistent(destination)
    assert start_writer(destination, 1).wait() == 0
    assert {path.name for path in tmp_path.iterdir()} <= {"export", ".export.lock"}


def test_concurrent_and_failed_writes_do_not_corrupt_the_export(tmp_path):
    destination = tmp_path / "export"
    processes = [start_writer(destination, 15) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert start_writer(
        destination, 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    ).wait()
    assert_consistent(destination)


def test_an_interrupted_non_atomic_swap_is_rolled_back(stub_bundle, monkeypatch):
    monkeypatch.setattr(staging, "_swap_atomically", lambda *_: False)
    catalog = Catalog.read(stub_bundle / "catalog.json")
    stub_bundle.rename(stub_bundle.with_name(f".{stub_bundle.name}.previous"))
    with staging.amend_directory(stub_bundle, catalog) as directory:
        assert list_problems(directory) == []
    assert list_problems(stub_bundle) == []


@pytest.mark.parametrize("name", ["notes.txt", ".git", "config.json"])
def test_user_files_are_never_deleted(stub_bundle, name):
    (stub_bundle / name).write_text("mine")
    with (
        pytest.raises(MoonshineError, match="--force"),
        stage_directory(stub_bundle, False, lambda _: None),
    ):
        pass
    with stage_directory(stub_bundle, True, lambda _: None) as staged:
        staged.commit()
    assert (stub_bundle.with_name(f"{stub_bundle.name}.replaced-1") / name).read_text() == "mine"


def test_a_bundle_without_its_models_gets_no_catalog_and_does_not_verify(stub_bundle):
    for path in stub_bundle.glob("*.ort"):
        path.unlink()
    assert ".ort is missing" in run("catalog", "write", stub_bundle, status=1).stderr
    catalog = Catalog.read(stub_bundle / "catalog.json")
    catalog.files = [entry for entry in catalog.files if not entry.engine]
    catalog.write(stub_bundle / "catalog.json")
    assert list_problems(stub_bundle) == [
        "missing: decoder_model_merged.ort",
        "missing: decoder_with_attention.ort",
        "missing: encoder_model.ort",
    ]


def test_a_streaming_export_may_omit_all_files_of_an_engine_but_not_some(tmp_path):
    directory = write_stub_streaming(tmp_path, "fast")
    shutil.rmtree(directory / "executorch")
    write_catalog(directory)
    (directory / "decoder.onnx_data").unlink()
    with pytest.raises(MoonshineError, match=r"decoder\.onnx_data is missing"):
        write_catalog(directory)


def test_enospc_while_staging_reports_the_destination(tmp_path):
    with (
        pytest.raises(OSError) as exc_info,
        stage_directory(tmp_path / "export", False, lambda _: None),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert f"No space left on device: {tmp_path / 'export'}." in describe_error(exc_info.value)


def test_enospc_while_amending_reports_the_cause(stub_bundle, monkeypatch):
    def fail_copy(source, destination, **_):
        raise OSError(errno.ENOSPC, "No space left on device", source, None, destination)

    monkeypatch.setattr(shutil, "copyfile", fail_copy)
    catalog = Catalog.read(stub_bundle / "catalog.json")
    with pytest.raises(OSError) as exc_info, staging.amend_directory(stub_bundle, catalog):
        pass
    assert describe_error(exc_info.value).startswith(f"No space left on device: {stub_bundle}.")
    assert list_problems(stub_bundle) == []


def test_a_user_file_is_listed_only_with_include(stub_bundle):
    (stub_bundle / "notes").mkdir()
    for name in (".env", "notes/usage.md"):
        (stub_bundle / name).write_text("mine")
    assert "left out: .env\nleft out: notes/usage.md" in run("catalog", "write", stub_bundle).stdout
    assert (
        "names no file" in run("catalog", "write", stub_bundle, "--include", "..", status=1).stderr
    )
    run(
        "catalog",
        "write",
        stub_bundle.name,
        "--include",
        f"{stub_bundle.name}/notes",
        cwd=stub_bundle.parent,
    )
    assert json.loads(run("catalog", "write", stub_bundle, "--json").stdout)["left_out"] == [".env"]
    assert list_problems(stub_bundle) == ["unlisted: .env"]


def test_a_parent_catalog_skips_user_files_and_replaced_exports(tmp_path):
    directory = write_stub_streaming(tmp_path, "fast")
    shutil.copytree(directory, tmp_path / f"{directory.name}.replaced-1")
    expected = {f"{directory.name}/{path}" for path in (*list_files(directory), "catalog.json")}
    for parent in (tmp_path, directory):
        (parent / ".env").touch()
    catalog = write_catalog(tmp_path)
    assert (catalog.paths, list(catalog.exports)) == (expected, [directory.name])
