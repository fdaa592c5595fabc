"""No command sequence loses user edits, or uploads a file that the user did not include."""

import errno
import json
import random
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from moonshine_export import (
    MoonshineError,
    check_export,
    download,
    evaluate,
    evaluation,
    publish,
    verify,
)
from moonshine_export.catalog.card_parts import Card, UserText
from moonshine_export.catalog.catalog import read_record
from moonshine_export.catalog.verify import write_catalog
from moonshine_export.cli.main import app
from moonshine_export.evaluation.transcription import Hypothesis
from moonshine_export.export import registry
from moonshine_export.runtime.audio.samples import write_wav
from support.media import make_silence
from support.programs import flip_byte
from support.small_exports import StubBuild, write_stub_bundle, write_stub_streaming

REPO = "team/speech"


class Workspace:
    """A stub export and the mock hub. Only model building, checks and inference are stubbed."""

    def __init__(self, job, root, hub, monkeypatch):
        self.root, self.hub = root, hub
        parent = root / "template"
        template = (
            write_stub_bundle(parent)
            if job == "attention"
            else write_stub_streaming(parent, "fast")
        )
        self.build = StubBuild(template)
        self.directory = self.build.run(root / "out").folder
        self.card = self.directory / "README.md"
        monkeypatch.setattr(registry, "revalidate_export", self.build.validator.run)
        monkeypatch.setattr(
            evaluation, "transcribe_clips", lambda _, clips, __: [Hypothesis("a", 1)] * len(clips)
        )

    @property
    def hub_files(self):
        return self.hub.repos[REPO].files if REPO in self.hub.repos else {}

    @property
    def evaluations(self):
        return read_record(self.directory).evaluations

    def export(self, force=False):
        outcome = self.build.run(self.root / "out", force)
        if not outcome.passed:
            raise MoonshineError(outcome.error)

    def write_data(self, name, *texts):
        directory = self.root / name
        directory.mkdir(parents=True, exist_ok=True)
        write_wav(directory / "a.wav", make_silence(0.1))
        rows = (json.dumps({"audio": "a.wav", "text": text}) for text in texts)
        (directory / "manifest.jsonl").write_text("\n".join(rows))
        return directory / "manifest.jsonl"

    def edit_hub_file(self, path, edit):
        files = self.hub_files
        self.hub.add(REPO, files | {path: edit(files[path].decode()).encode()})


def add_text(card, text, position):
    anchor = {"top": "<!-- moonshine-export: generated", "generated": "## Size and accuracy"}
    if position == "metadata":
        return card.replace("---\n", f"---\n{text}: true\n", 1)
    if position == "end":
        return f"{card}\n{text}\n"
    return card.replace(anchor[position], f"{text}\n\n{anchor[position]}", 1)


def read_tree(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture(params=["attention", "streaming"])
def workspace(request, tmp_path, local_hub, monkeypatch):
    return Workspace(request.param, tmp_path, local_hub, monkeypatch)


@pytest.mark.parametrize("seed", range(4))
def test_random_command_sequences_lose_and_leak_nothing(workspace, seed):
    rng = random.Random(seed)
    directory, root = workspace.directory, workspace.root
    user_texts, card_texts, hub_texts, private_texts, clip_counts = [], [], [], set(), set()

    def edit_card(text):
        position = rng.choice(["top", "end", "metadata", "generated"])
        workspace.card.write_text(add_text(workspace.card.read_text(), text, position))
        user_texts.append(text)
        card_texts.extend([text] * (position != "generated"))

    def edit_hub_card(text):
        if "README.md" in workspace.hub_files:
            position = rng.choice(["top", "end", "metadata", "generated"])
            workspace.edit_hub_file("README.md", lambda card: add_text(card, text, position))
            user_texts.append(text)
            hub_texts.append(text)

    def add_file(text):
        (directory / rng.choice([f"{text}.txt", f".{text}"])).write_text(text)
        user_texts.append(text)
        private_texts.add(text)

    def run_catalog_write(_):
        paths = [path for text in sorted(private_texts) for path in directory.glob(f"*{text}*")]
        included = paths[: rng.randrange(2)]
        write_catalog(directory, include=included)
        private_texts.difference_update(path.read_text() for path in included)

    def run_evaluate(_):
        texts = ["a"] * rng.randint(1, 3)
        evaluate(directory, workspace.write_data("private-login/test", *texts), record=True)
        clip_counts.add(len(texts))

    def run_publish(_):
        force = rng.random() < 0.3
        publish(directory, REPO, force=force)
        assert all(text.encode() in b"".join(workspace.hub_files.values()) for text in card_texts)
        if force:
            hub_texts.clear()

    def run_download(_):
        if workspace.hub_files:
            copy, _ = download(REPO, root / "downloads/copy", force=rng.random() < 0.3)
            assert verify(copy) == []
            if rng.random() < 0.5:
                user_texts.append(f"{user_texts[-1:]}-in-the-download")
                (copy / "README.md").write_text(add_text("", user_texts[-1], "end"))

    commands = [edit_card, edit_hub_card, add_file, run_catalog_write, run_evaluate, run_download]
    commands += [run_publish, run_publish, lambda _: workspace.export(force=rng.random() < 0.5)]
    commands.append(lambda _: check_export(directory, record=True))
    for index in range(40):
        try:
            rng.choice(commands)(f"text{index}x")
        except MoonshineError as error:
            assert "--force" in str(error)
        released = b"".join(workspace.hub_files.values())
        existing = read_tree(root / "out") + read_tree(root / "downloads") + released
        assert [text for text in user_texts if text.encode() not in existing] == []
        assert [text for text in card_texts if text not in workspace.card.read_text()] == []
        assert [text for text in hub_texts if text.encode() not in released] == []
        uploaded = repr([repo.commits for repo in workspace.hub.repos.values()])
        assert [text for text in (*private_texts, "private-login") if text in uploaded] == []
        assert {result.clips for result in workspace.evaluations} == clip_counts


def test_every_writer_keeps_the_user_text_and_backs_up_an_edited_generated_part(workspace):
    data = workspace.write_data("data", "a")
    writers = (
        workspace.export,
        lambda: check_export(workspace.directory, record=True),
        lambda: evaluate(workspace.directory, data, record=True),
    )
    for number, write in enumerate(writers, 1):
        card = workspace.card.read_text()
        for position in ("top", "end", "metadata", "generated"):
            card = add_text(card, f"{position}{number}", position)
        workspace.card.write_text(card)
        write_catalog(workspace.directory)
        write()
        new = ModelCard.load(workspace.card)
        assert new.data[f"metadata{number}"] is True and f"generated{number}" not in new.text
        assert all(f"{position}{n}" in new.text for position in ("top", "end") for n in (1, number))
        name = f"{workspace.directory.name}.edited-{number}.README.md"
        assert workspace.directory.with_name(name).read_text() == card
        assert verify(workspace.directory) == []


def test_publish_merges_hub_and_local_user_text(workspace):
    original = workspace.card.read_text()
    publish(workspace.directory, REPO)
    workspace.edit_hub_file("README.md", lambda card: add_text(card, "From the hub.", "end"))
    for text in ("First draft.", "Corrected."):
        workspace.card.write_text(add_text(original, text, "top"))
        publish(workspace.directory, REPO)
    card = workspace.hub_files["README.md"].decode()
    assert "From the hub." in card and "Corrected." in card and "First draft." not in card
    assert verify(download(REPO, workspace.root / "copy")[0]) == []


@pytest.mark.parametrize("name", ["README.md", "NOTICE"])
def test_an_unmergeable_hub_edit_needs_force(workspace, name):
    publish(workspace.directory, REPO)
    path = min(path for path in workspace.hub_files if path.endswith(name))
    workspace.edit_hub_file(path, lambda text: text.replace("Moonshine", "Sunshine"))
    with pytest.raises(MoonshineError, match=f"{name} whose edits on the hub.*--force"):
        publish(workspace.directory, REPO)
    publish(workspace.directory, REPO, force=True)
    assert b"Sunshine" not in workspace.hub_files[path]


def test_a_card_that_the_hub_rejects_creates_no_repository(workspace):
    card = add_text(workspace.card.read_text(), "license_link: elsewhere #", "metadata")
    workspace.card.write_text(card.replace("license_link", '"license_link"'))
    with pytest.raises(MoonshineError, match=r"400.*license_link. must be a valid uri"):
        publish(workspace.directory, REPO)
    assert not workspace.hub.repos


def test_a_data_set_is_identified_by_its_content(workspace):
    clinic = workspace.write_data("clinic/test", "a", "b c")
    evaluate(workspace.directory, clinic, record=True, data_name="Clinic")
    evaluate(workspace.directory, clinic, record=True, limit=1)
    evaluate(workspace.directory, workspace.write_data("calls/test", "a", "a"), record=True)
    evaluate(workspace.directory, workspace.write_data("moved", "b c", "a"), record=True)
    rows = [(result.data[:8], result.clips, result.error_rate) for result in workspace.evaluations]
    assert rows == [("Clinic", 2, 0.666667), ("data set", 1, 0), ("data set", 2, 0)]


def test_an_evaluation_is_retained_until_a_model_hash_changes(workspace):
    evaluate(workspace.directory, workspace.write_data("data", "a"), record=True, data_name="Mine")
    workspace.export()
    assert [result.data for result in workspace.evaluations] == ["Mine"]
    publish(workspace.directory, REPO)
    publish(workspace.build.run(workspace.root / "elsewhere").folder, REPO)
    assert b"| Mine |" in workspace.hub_files["README.md"]
    flip_byte(min(workspace.build.template.glob("encoder*")))
    workspace.export()
    assert workspace.evaluations == ()


def test_results_are_printed_when_they_cannot_be_recorded(workspace, monkeypatch):
    def fail_copy(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fail_copy)
    data = workspace.write_data("data", "a b")
    command = ["evaluate", str(workspace.directory), "--audio", str(data), "--record"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 1 and "50.00%" in result.stdout
    assert "Nothing was recorded" in result.stderr and "No space left" in result.stderr


MARKDOWN = st.lists(st.sampled_from(["word", "é", "\n", "\n\n", "    code", "---", "<!-- x -->"]))


@given(
    st.sampled_from(["", "datasets:\n- a\n- b", "# note\nmetrics:\n  wer: 1"]),
    MARKDOWN.map(lambda parts: "".join(parts).strip()),
    MARKDOWN.map(lambda parts: "".join(parts).strip()),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_card_round_trips_with_any_newline_and_encoding(
    tmp_path_factory, metadata, before, after, newline, encoding
):
    card = Card('license: "mit"', "# Title\n\nBody", UserText(metadata, before, after), False, True)
    path = tmp_path_factory.getbasetemp() / "README.md"
    path.write_bytes(card.render().decode().replace("\n", newline).encode(encoding))
    assert Card.read(path) == card
