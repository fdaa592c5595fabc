"""Decoding media files and arrays to 16 kHz mono samples at their presentation times."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langcodes.data_dicts import LANGUAGE_ALPHA3, LANGUAGE_ALPHA3_BIBLIOGRAPHIC

from moonshine_export.runtime.audio import load_audio
from moonshine_export.runtime.audio.media import find_language_tags
from moonshine_export.runtime.audio.samples import concatenate_blocks, convert_blocks
from moonshine_export.runtime.errors import MoonshineError
from support.media import SECOND, find_onsets, make_silence, write_latin1_tagged_wav, write_media


def make_tone(seconds=1.0, rate=SECOND, frequency=440):
    return (0.5 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * rate)) / rate)).astype("f")


@pytest.mark.parametrize("gap", [0.6, 4, 11, 600])
def test_audio_after_a_gap_keeps_its_timestamp(tmp_path, caplog, gap):
    path = write_media(tmp_path / "a.mkv", "pcm_s16le", [(0, make_tone()), (1 + gap, make_tone())])
    assert find_onsets(load_audio(path)) == pytest.approx([0, 1 + gap], abs=0.01)
    assert "the first at 0:01.0" in caplog.text


def test_track_keeps_its_start_delay(tmp_path):
    path = write_media(tmp_path / "a.mkv", "pcm_s16le", [(0, make_tone(9))], [(8, make_tone())])
    assert find_onsets(load_audio(path, track=2)) == pytest.approx([8], abs=0.01)


def test_timestamp_jump_of_days_is_rejected(tmp_path):
    track = [(0, make_tone()), (3 * 86400, make_tone())]
    path = write_media(tmp_path / "a.mkv", "pcm_s16le", track)
    with pytest.raises(MoonshineError, match="24 hours"):
        load_audio(path)


def test_tags_that_are_not_utf8_are_ignored(tmp_path):
    path = write_latin1_tagged_wav(tmp_path / "a.wav", make_tone())
    assert load_audio(path) == pytest.approx(make_tone(), abs=1e-4)


def duplicate_content(content):
    return content * 2


def append_zeros(content):
    return content + bytes(9000)


def overwrite_bytes(content):
    offset = len(content) // 3
    return content[:offset] + b"\xff" * 400 + content[offset + 400 :]


def truncate_content(content):
    return content[:-2000]


@pytest.mark.parametrize(
    ("name", "codec", "corrupt", "expected"),
    [
        ("a.mp3", "libmp3lame", duplicate_content, [0, 3, 5, 8]),
        ("a.mp3", "libmp3lame", append_zeros, [0, 3]),
        ("a.m4a", "aac", overwrite_bytes, [0, 3]),
        ("a.flac", "flac", truncate_content, [0, 3]),
    ],
)
def test_only_corrupt_packets_are_skipped(tmp_path, caplog, name, codec, corrupt, expected):
    samples = np.concatenate([make_tone(2), make_silence(1), make_tone(1.3), make_silence(0.7)])
    samples += np.random.default_rng(0).normal(0, 0.005, len(samples)).astype("f")
    path = write_media(tmp_path / name, codec, [(0, samples)])
    # PyAV 19 understates the encoder's delay in an MP3's header, so players start it late too.
    delay = find_onsets(load_audio(path))[0]
    assert delay < 0.04
    path.write_bytes(corrupt(path.read_bytes()))
    # A concatenated MP3 keeps the encoder padding around its first part.
    tolerance = 0.25 if expected[2:] else 0.02
    assert find_onsets(load_audio(path)) - delay == pytest.approx(expected, abs=tolerance)
    assert caplog.text.count("skipped") == 1


@pytest.mark.parametrize("gain", [1, -1, -0.7])
def test_downmix_does_not_cancel_inverted_channels(tmp_path, gain):
    tone = make_tone()
    path = write_media(tmp_path / "a.wav", "pcm_s16le", [(0, np.stack([tone, gain * tone]))])
    assert np.abs(load_audio(path)) == pytest.approx(np.abs(tone) * (1 + abs(gain)) / 2, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "expected_track"),
    [
        ({"language": "es"}, 3),
        ({"language": "ko"}, 2),
        ({"language": "pt-BR"}, 4),
        ({"language": "es", "track": 1}, 1),
    ],
)
def test_track_selection_prefers_language_then_default(tmp_path, caplog, options, expected_track):
    tracks = [[(0, make_tone(seconds))] for seconds in (1, 2, 3, 4)]
    tags = ("eng", "fre", "spa", "por")
    path = write_media(tmp_path / "a.mkv", "pcm_s16le", *tracks, languages=tags, default=1)
    assert len(load_audio(path, **options)) == expected_track * SECOND
    assert (f"using audio track {expected_track}" in caplog.text) == ("track" not in options)
    with pytest.raises(MoonshineError, match=r"no audio track 5. Choose 1 \(eng\), 2"):
        load_audio(path, track=5)


def test_every_language_matches_its_three_letter_tags():
    codes = (code for code in LANGUAGE_ALPHA3 if len(code) == 2)
    # Exclude the withdrawn ISO 639-1 codes.
    current = [code for code in codes if code not in ("bh", "ji", "jw", "mo", "sh", "in", "iw")]
    assert len(current) > 180
    for code in current:
        tags = {code, LANGUAGE_ALPHA3[code], LANGUAGE_ALPHA3_BIBLIOGRAPHIC.get(code, code)}
        assert tags <= set(find_language_tags(code))
    assert find_language_tags("fr") == ["fr", "fra", "fre"]


@given(
    st.sampled_from([8000, 16000, 22050, 44100, 48000]),
    st.sampled_from(["float32", "float64", "int16", "int32", "uint8"]),
    st.sampled_from(["mono", "channels last", "channels first"]),
    st.integers(1, 7),
)
def test_conversion_is_invariant_to_array_format(rate, dtype, layout, block_count):
    integer_formats = {"int16": (2**15, 0), "int32": (2**31, 0), "uint8": (128, 128)}
    scale, bias = integer_formats.get(dtype, (1, 0))
    samples = (make_tone(rate=rate).astype(float) * scale + bias).astype(dtype)
    parts = np.array_split(samples, block_count)
    if layout != "mono":
        parts = [np.stack([part, part], axis=int(layout == "channels last")) for part in parts]
    actual = concatenate_blocks(convert_blocks(parts, rate))
    assert len(actual) == SECOND
    assert np.abs(actual - make_tone())[100:-100].max() < 0.02


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(9, np.int16), None, "Pass its sample_rate"),
        (np.zeros((99, 2), "f"), None, "Pass its sample_rate"),
        (np.zeros(9, np.int64), 16000, "int64"),
        (np.zeros(9, "f"), 44.1, "Hz, got 44.1"),
    ],
)
def test_ambiguous_array_is_rejected(audio, rate, message):
    with pytest.raises(MoonshineError, match=message):
        list(convert_blocks(audio, rate))
