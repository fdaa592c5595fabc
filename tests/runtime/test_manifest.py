"""Manifests in the formats that data sets and spreadsheets use."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.runtime.audio.manifest import find_clips
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.runtime.errors import MoonshineError

TEXTS = ['"Größe, he said; twice', "no"]
MANIFESTS = {
    "nemo.json": '{"audio_filepath": "a.flac", "duration": 1, "text": "\\"Größe, he said; twice"}\n'
    '{"audio_filepath": "b.mp3", "text": "no"}',
    "metadata.csv": 'file_name,transcription\r\na.flac,"""Größe, he said; twice"\r\nb.mp3,no\r\n',
    "excel.csv": "\ufeffsep=;\nOur clips;;\n\nFile Name;Text;\n"
    'a.flac;"""Größe, he said; twice";\n;;\n'
    "clips\\b.mp3; no ;\n",
    "test.tsv": 'client_id\tpath\tsentence\n1\ta.flac\t"Größe, he said; twice\n2\tb.mp3\tno\n',
    "resaved.tsv": 'path\tsentence\r\na.flac\t"""Größe, he said; twice"\r\nb.mp3\tno\r\n',
    "1-2.trans.txt": 'a "Größe, he said; twice\nb no\n',
}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.flac", "clips/b.mp3"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", MANIFESTS)
def test_all_manifest_formats_give_the_same_clips(directory, name, encoding):
    (directory / name).write_bytes(MANIFESTS[name].encode(encoding))
    is_auto_detected = name in ("metadata.csv", "test.tsv", "1-2.trans.txt")
    clips = find_clips([directory if is_auto_detected else directory / name])
    assert [(c.path.name, c.text) for c in clips] == [("a.flac", TEXTS[0]), ("b.mp3", TEXTS[1])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file_name,text\na.flac,one, two\n", "line 2, has more cells"),
        (b'file_name,text\na.flac,"one\na.flac,two\n', "a quote that is not closed"),
        (b"file_name,text\na.flac,Gr\xf6\xdfe\n", "Save it again as UTF-8"),
        (b"a.flac,one\n", "no header"),
        (b"file_name,text\n\nc.flac,one\n", "line 3: .*c.flac does not exist"),
        (b"file_name,offset\na.flac,-1\n", "must be seconds"),
    ],
)
def test_malformed_table_is_rejected(directory, content, message):
    (directory / "metadata.csv").write_bytes(content)
    with pytest.raises(MoonshineError, match=message):
        find_clips([directory])


@given(
    st.lists(st.text(" aé,;\"'|\t", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_round_trips_through_csv(tmp_path_factory, texts, delimiter):
    directory = tmp_path_factory.getbasetemp()
    (directory / "a.wav").touch()
    with (directory / "sheet.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [("text", "path"), *((text, "a.wav") for text in texts)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [clip.text for clip in find_clips([directory / "sheet.csv"])] == texts


def test_tsv_distinguishes_unescaped_quotes_from_multiline_cells(directory):
    for rows, expected in (
        ('a.flac\t"one\na.flac\ttwo"\n', ['"one', 'two"']),
        ('a.flac\t"one\ntwo"\n', ["one\ntwo"]),
    ):
        (directory / "test.tsv").write_text(f"path\tsentence\n{rows}")
        assert [clip.text for clip in find_clips([directory])] == expected


def test_offset_and_duration_select_a_span_of_the_file(tmp_path):
    write_wav(tmp_path / "long.wav", np.repeat(np.arange(30) / 32, 16000))
    spans = [{"offset": 12, "duration": 11}, {"offset": 29}, {"duration": 1}, {"offset": 31}]
    rows = (json.dumps({"audio_filepath": "long.wav"} | span) for span in spans)
    (tmp_path / "nemo.json").write_text("\n".join(rows))
    *clips, out_of_range = find_clips([tmp_path / "nemo.json"])
    actual = [(round(32 * clip.samples[0]), len(clip.samples) / 16000) for clip in clips]
    assert actual == [(12, 11), (29, 1), (0, 30)]
    with pytest.raises(MoonshineError, match="ends before 31"):
        list(out_of_range.read_blocks())
