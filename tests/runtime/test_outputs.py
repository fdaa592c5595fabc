"""Outputs overwrite only explicitly named files, and preserve their mode and links."""

import os
import stat
import sys

import pytest

from moonshine_export.export.attention.script import assemble_script
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.runtime.files import open_output, write_atomically
from support.media import make_silence
from support.programs import PROGRAM, run


@pytest.mark.parametrize("interface", ["command", "script"])
def test_overwriting_a_file_in_the_output_directory_needs_force(stub_bundle, tmp_path, interface):
    program = [*PROGRAM, "transcribe", stub_bundle]
    if interface == "script":
        (tmp_path / "script.py").write_text(assemble_script())
        program = [sys.executable, "script.py", "--model-dir", stub_bundle]
    for name in ("a.wav", "b.wav"):
        write_wav(tmp_path / name, make_silence(1))
    (tmp_path / "b.txt").write_text("corrected")
    arguments = ("a.wav", "b.wav", "-o", ".", "--format", "txt")
    message = run(*arguments, program=program, cwd=tmp_path, status=1).stderr
    assert "b.txt exists already" in message and "--force" in message
    assert (tmp_path / "b.txt").read_text() == "corrected" and not (tmp_path / "a.txt").exists()
    run(*arguments, "--force", program=program, cwd=tmp_path)
    assert (tmp_path / "b.txt").read_text().strip() == ""
    run("a.wav", "-o", "b.txt", program=program, cwd=tmp_path)


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["file", "link"])
def test_open_output_preserves_mode_and_links(tmp_path, create_link, name):
    (tmp_path / "file").write_text("old")
    (tmp_path / "file").chmod(0o600)
    create_link(tmp_path / "file", tmp_path / "link")
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / name) as temp_path:
        temp_path.write_text("half")
        raise KeyboardInterrupt
    assert (tmp_path / name).read_text() == "old"
    with open_output(tmp_path / name) as temp_path:
        temp_path.write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new", "new"]
    assert (tmp_path / "file").samefile(tmp_path / "link")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_write_atomically_does_not_follow_symlinks(tmp_path):
    (tmp_path / "blob").write_text("shared")
    (tmp_path / "catalog.json").symlink_to("blob")
    write_atomically(tmp_path / "catalog.json", b"new")
    assert (tmp_path / "blob").read_text() == "shared"


def test_script_reports_owner_and_revision_of_downloaded_bundle(stub_bundle, hub, tmp_path):
    files = {path.name: path.read_bytes() for path in stub_bundle.iterdir()}
    commit = hub.add("ipsilondev/moonshine-attention-ort-es", files)
    (tmp_path / "script.py").write_text(assemble_script())
    write_wav(tmp_path / "a.wav", make_silence(1))
    arguments = ("script.py", "a.wav", "--lang", "es")
    message = run(*arguments, program=[sys.executable], cwd=tmp_path, env=hub.env).stderr
    assert "third party, ipsilondev" in message and f"ort-es@{commit}" in message
