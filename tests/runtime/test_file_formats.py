"""Media, manifest and subtitle file formats."""

import html
import json

import av
import numpy as np
import pytest
import srt
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.runtime.audio import load_audio
from moonshine_export.runtime.audio.manifest import read_manifest
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.runtime.text.subtitles import build_cues, format_srt, format_vtt
from moonshine_export.runtime.transcript import transcribe_long
from support.programs import SHARED, needs_shared, run


def encode_media(path, samples, codec, rate=48000, layout="stereo", video=False):
    with av.open(str(path), "w") as media:
        video_stream = media.add_stream("mpeg4", 5, width=32, height=32) if video else None
        audio_stream = media.add_stream(codec, rate, layout=layout) if codec else None
        if video_stream:
            image = av.VideoFrame(32, 32, "yuv420p")
            media.mux([*video_stream.encode(image), *video_stream.encode()])
        if audio_stream:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            media.mux([*audio_stream.encode(frame), *audio_stream.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("año nuevo.wav", "pcm_s24le", {"rate": 96000, "layout": "5.1"}),
        ("a.wav", "pcm_u8", {"rate": 11025}),
        ("a:b.flac", "flac", {}),
        ("a.mp3", "libmp3lame", {}),
        ("a.m4a", "aac", {}),
        ("a.webm", "libopus", {}),
        ("film.mp4", "aac", {"video": True}),
    ],
)
def test_media_formats_give_the_same_transcript(model, clips, tmp_path, name, codec, options):
    expected = transcribe_long(model, clips[0].samples)
    path = encode_media(tmp_path / name, clips[0].samples, codec, **options)
    actual = transcribe_long(model, load_audio(path))
    assert actual["text"] == expected["text"]
    expected_span = expected["chunks"][5]["timestamp"]
    assert actual["chunks"][5]["timestamp"] == pytest.approx(expected_span, abs=0.05)


@needs_shared
def test_third_party_files_are_decoded_or_rejected_with_a_hint():
    for row in map(json.loads, (SHARED / "speech/formats/manifest.jsonl").read_text().splitlines()):
        path = SHARED / "speech/formats" / row["audio"]
        if row["pyav"]["ok"]:
            assert abs(len(load_audio(path)) - row["pyav"]["frames"] * 16000 / row["rate"]) < 140
        else:
            with pytest.raises(MoonshineError, match="Save it again"):
                load_audio(path)


def test_invalid_files_are_reported_and_the_rest_are_transcribed(fast_bundle, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.mp3").write_text("not sound\n" * 50)
    encode_media(tmp_path / "mute.mp4", None, None, video=True)
    encode_media(tmp_path / "nan.wav", np.full(999, np.nan, "f"), "pcm_f32le", 16000, "mono")
    inputs = [*sorted(tmp_path.iterdir()), tmp_path / "absent.wav", fast_bundle / "test.wav"]
    message = run(
        "transcribe", fast_bundle, *inputs, "-o", tmp_path / "texts", "--format", "txt", status=1
    ).stderr
    for fragment in ("is empty", "no audio track", "NaN", "not audio", "not a file", "5 of 6"):
        assert fragment in message
    assert [path.name for path in (tmp_path / "texts").iterdir()] == ["test.txt"]
    message = run("transcribe", tmp_path, fast_bundle / "test.wav", status=1).stderr
    assert "not an attention bundle" in message


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{"audio": "a.wav", "text": "é"}\r\n\r\n',
        '\n {"Audio": " a.wav", "Text": "é", "extra": 1} ',
        '{"audio": ".\\\\a.wav", "text": "\\u00e9", "words": null}\r',
    ],
)
def test_manifest_tolerates_bom_whitespace_case_and_backslashes(tmp_path, content):
    (tmp_path / "a.wav").touch()
    (tmp_path / "clips.jsonl").write_bytes(content.encode())
    clips = read_manifest(tmp_path / "clips.jsonl")
    assert [(clip.path, clip.text) for clip in clips] == [(tmp_path / "a.wav", "é")]


@given(
    st.recursive(
        st.none() | st.floats() | st.sampled_from(["a.wav", "", "1,5", "\0"]),
        lambda children: (
            st.lists(children)
            | st.dictionaries(st.sampled_from(["audio", "text", "words", "start", "end"]), children)
        ),
    )
)
def test_any_manifest_line_is_parsed_or_reported_by_number(tmp_path_factory, row):
    directory = tmp_path_factory.getbasetemp()
    (directory / "a.wav").touch()
    (directory / "clips.jsonl").write_text('{"audio": "a.wav"}\n' + json.dumps(row))
    try:
        assert len(read_manifest(directory / "clips.jsonl")) == 2
    except MoonshineError as error:
        assert "line 2" in str(error)


WORDS = st.sampled_from(
    ["so", "well,", "done.", "Mr.", "<i>", "a&b", "-->", "{\\an8}", "extraordinarily", "語"]
)


@given(st.lists(st.tuples(WORDS, st.floats(0.02, 0.9), st.floats(0, 1.2)), max_size=80))
def test_subtitles_round_trip_through_third_party_parsers(timed_words):
    chunks, start = [], 3590.0
    for text, duration, pause in timed_words:
        chunks.append({"text": text, "timestamp": [round(start, 3), round(start + duration, 3)]})
        start += duration + pause
    transcript, expected = {"chunks": chunks}, "".join(text for text, _, _ in timed_words)
    srt_cues = list(srt.parse(format_srt(transcript)))
    srt_text = "".join(cue.content for cue in srt_cues).replace("\u2060", "")
    vtt_text = "".join(cue.text for cue in webvtt.from_string(format_vtt(transcript)))
    assert "".join(srt_text.split()) == expected
    assert "".join(html.unescape(vtt_text).split()) == expected
    assert not any(markup in cue.content for cue in srt_cues for markup in ("<i", "{\\", "-->"))
    cues = build_cues(chunks)
    assert all(len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42 for cue in cues)
    assert (np.diff([time for cue in cues for time in cue[:2]]) >= 0).all()


def test_cues_break_at_pauses_and_sentences():
    texts = ["That", "was", "all", "for", "today.", "Thank", "you", "Mr.", "Hale", "Goodbye"]
    starts = [0.3 * index for index in range(9)] + [5]
    chunks = [{"text": t, "timestamp": [s, s + 0.3]} for t, s in zip(texts, starts, strict=True)]
    assert [cue.lines for cue in build_cues(chunks)] == [
        ["That was all for today."],
        ["Thank you Mr. Hale"],
        ["Goodbye"],
    ]
