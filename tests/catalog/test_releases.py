"""Publishing and downloading with the real client, against a local hub."""

import json
import shutil

import pytest

from moonshine_export import MoonshineError, open_export
from moonshine_export.catalog.catalog import list_files
from moonshine_export.catalog.verify import verify
from support.mock_hub import TOKEN
from support.programs import flip_byte, run
from support.small_exports import write_stub_bundle, write_stub_streaming

REPO = "team/speech"


def publish(hub, directory, *options, status=0, env=None):
    result = run(
        "publish", directory, "--repo", REPO, *options, env=hub.env | (env or {}), status=status
    )
    assert TOKEN not in result.stdout + result.stderr
    return result


def get_released_paths(hub):
    return hub.repos[REPO].files.keys() - {".gitattributes"} if REPO in hub.repos else set()


def test_a_bundle_round_trips_through_one_private_commit(hub, stub_bundle, tmp_path):
    (stub_bundle / "private notes.txt").write_text("not for the hub")
    assert "Would create" in publish(hub, stub_bundle, "--dry-run").stdout
    assert not hub.repos
    commit = json.loads(publish(hub, stub_bundle, "--json").stdout)["commit"]
    repo = hub.repos[REPO]
    assert (repo.private, repo.head, len(repo.commits)) == (True, commit, 2)
    assert get_released_paths(hub) == {*list_files(stub_bundle), "catalog.json"} - {
        "private notes.txt"
    }
    assert not any(TOKEN.encode() in content for content in repo.files.values())
    pinned = stub_bundle.with_name(f"{stub_bundle.name}.catalog.json")
    assert json.loads(pinned.read_text())["revision"] == commit

    publish(hub, stub_bundle)
    assert repo.head == commit
    run("download", f"{REPO}@{commit}", cwd=tmp_path, env=hub.env)
    run("catalog", "verify", tmp_path / "speech")
    assert (tmp_path / "speech/catalog.json").read_text() == pinned.read_text()


def test_publish_needs_force_to_replace_unmanaged_files_or_another_profile(
    hub, stub_bundle, tmp_path
):
    hub.add(REPO, {"README.md": b"A long card of my own. " * 20})
    assert "README.md" in publish(hub, stub_bundle, status=1).stderr
    publish(hub, stub_bundle, "--force")
    exact = write_stub_bundle(tmp_path, "exact")
    assert "another variant or profile" in publish(hub, exact, status=1).stderr


def test_streaming_exports_share_a_repository(hub, tmp_path):
    first, second = (
        write_stub_streaming(tmp_path / "local", contract) for contract in ("anira", "fast")
    )
    publish(hub, first, "--public")
    before = dict(hub.repos[REPO].files)
    publish(hub, second)
    files = hub.repos[REPO].files
    assert not hub.repos[REPO].private
    assert {path for path in before if files[path] != before[path]} == {"README.md", "catalog.json"}
    top_level = {path.partition("/")[0] for path in get_released_paths(hub)}
    assert top_level == {"README.md", "catalog.json", "tiny-en", "tiny-en-fast"}
    assert b"## tiny-en/" in files["README.md"] and b"## tiny-en-fast/" in files["README.md"]

    output_directory = tmp_path / "downloaded"
    command = ("download", REPO, "--out", output_directory)
    for variant in ("tiny-en-fast", "tiny-en"):
        run(*command, "--variant", variant, "--engine", "onnxruntime", env=hub.env)
    assert verify(output_directory) == verify(output_directory / "tiny-en") == []
    assert (output_directory / "tiny-en-fast/decoder.onnx_data").exists()
    assert not list(output_directory.rglob("*.pte"))
    assert "Choose from" in run(*command, "--variant", "x", env=hub.env, status=1).stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (["repos/create", 401, 9], "401"),
        (["preupload", 403, 9], "403"),
        (["objects/batch", 429, 1], None),
        (["PUT /lfs", 500, 1], None),
        (["PUT /lfs", 403, 9], "403"),
        (["PUT /lfs", "cut", 1], None),
        (["/commit/", 429, 1], "429"),
        (["/commit/", 500, 1], "500"),
        (["/commit/", "cut", 1], "connection failed"),
    ],
)
def test_a_hub_failure_leaves_no_partial_release(hub, stub_bundle, fault, message):
    hub.faults.append(fault)
    result = publish(hub, stub_bundle, status=1 if message else 0)
    if message:
        assert message in result.stderr
        assert get_released_paths(hub) == set()
        hub.faults.clear()
        publish(hub, stub_bundle)
    assert get_released_paths(hub) == {*list_files(stub_bundle), "catalog.json"}


def test_publishing_needs_a_token_and_an_unchanged_export_that_passed(hub, stub_bundle):
    assert "write token" in publish(hub, stub_bundle, status=1, env={"HF_TOKEN": ""}).stderr
    flip_byte(stub_bundle / "tokens.txt")
    assert "changed: tokens.txt" in publish(hub, stub_bundle, status=1).stderr
    flip_byte(stub_bundle / "tokens.txt")
    report = stub_bundle / "validation.json"
    report.write_text(report.read_text().replace('"status": "passed"', '"status": "failed"', 1))
    run("catalog", "write", stub_bundle)
    assert "did not pass" in publish(hub, stub_bundle, status=1).stderr
    assert not hub.repos


def test_a_corrupt_download_creates_no_output_directory(hub, stub_bundle, tmp_path):
    publish(hub, stub_bundle)
    files = hub.repos[REPO].files
    files["NOTICE"] = b"X" + files["NOTICE"][1:]
    assert "changed: NOTICE" in run("download", REPO, cwd=tmp_path, env=hub.env, status=1).stderr
    assert not (tmp_path / "speech").exists()


def test_a_fine_tune_replaces_another_model_only_with_force(hub, stub_bundle, tmp_path):
    publish(hub, stub_bundle)
    other = write_stub_bundle(tmp_path, weights="a fine-tune")
    assert "made from other weights" in publish(hub, other, status=1).stderr
    publish(hub, other, "--force")


def test_a_release_deletes_no_model_without_force(hub, tmp_path):
    directory = write_stub_streaming(tmp_path, "anira")
    publish(hub, directory)
    shutil.rmtree(directory / "executorch")
    run("catalog", "write", directory)
    assert ".pte, which this export lacks" in publish(hub, directory, status=1).stderr
    assert "tiny-en/executorch/decoder.pte" in get_released_paths(hub)


@pytest.mark.parametrize("job", ["attention", "streaming"])
def test_a_config_that_contradicts_the_graphs_is_neither_opened_nor_published(hub, tmp_path, job):
    directory = (
        write_stub_bundle(tmp_path)
        if job == "attention"
        else write_stub_streaming(tmp_path, "fast")
    )
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_layers": 8}))
    with pytest.raises(MoonshineError, match=r"config\.json (has num_layers 8|does not match)"):
        open_export(directory)
    run("catalog", "write", directory)
    assert "config.json" in publish(hub, directory, status=1).stderr


def test_a_card_edited_on_the_hub_does_not_block_the_download(hub, stub_bundle, tmp_path):
    publish(hub, stub_bundle)
    hub.repos[REPO].files["README.md"] += b"Now with a typo fixed."
    for _ in range(2):
        result = run("download", REPO, cwd=tmp_path, env=hub.env)
        assert "README.md of team/speech differs" in result.stderr
    assert (tmp_path / "speech/README.md").read_bytes().endswith(b"fixed.")
    assert verify(tmp_path / "speech") == []
