import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.graph.builder import make_value
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.runtime.attention.model import MoonshineAttention
from moonshine_export.runtime.audio import load_audio
from moonshine_export.runtime.audio.manifest import find_clips
from moonshine_export.runtime.audio.segments import find_speech_segments
from moonshine_export.runtime.decoding import AlignmentHeads, Decoded, RepetitionDetector
from moonshine_export.runtime.transcript import transcribe_long
from moonshine_export.validate.scoring import (
    compute_boundary_errors,
    compute_error_rate,
    normalize_text,
)
from support.media import SECOND, make_silence
from support.programs import SHARED, needs_shared, run


def test_speech_40_db_below_adjacent_speech_is_transcribed(model, clips):
    parts = [
        clips[0].samples,
        make_silence(0.2),
        clips[2].samples / 100,
        make_silence(0.2),
        clips[4].samples,
    ]
    text = transcribe_long(model, np.concatenate(parts))["text"]
    assert compute_error_rate([" ".join(clip.text for clip in clips[0:5:2])], [text]) < 0.06


def test_long_audio_neither_drifts_nor_depends_on_threads_or_blocks(fast_bundle, model, clips):
    period = np.concatenate([clips[0].samples, make_silence(12)])[: 12 * SECOND]
    audio = np.tile(period, 22)
    result = transcribe_long(model, audio)
    assert normalize_text(result["text"]) == normalize_text(" ".join([clips[0].text] * 22))
    word_count = len(clips[0].text.split())
    ends = np.array(
        [chunk["timestamp"][1] for chunk in result["chunks"][word_count - 1 :: word_count]]
    )
    assert np.ptp(ends - 12 * np.arange(22)) < 0.05
    assert (
        transcribe_long(MoonshineAttention(fast_bundle, threads=1), np.array_split(audio, 97))
        == result
    )


@given(
    st.lists(
        st.tuples(st.floats(0.3, 40), st.floats(0, 3), st.floats(-40, 0)), min_size=1, max_size=5
    ),
    st.floats(2, 30) | st.just(120),
)
def test_segments_cover_every_loud_sample_exactly_once(utterances, max_seconds):
    rng, parts = np.random.default_rng(0), []
    for seconds, pause, level in utterances:
        time = np.arange(int(seconds * SECOND)) / SECOND
        voice = sum(np.sin(2 * np.pi * 130 * k * time + rng.random()) for k in (1, 2, 3, 4, 5))
        parts += [
            voice * np.sin(np.pi * 4 * time) ** 4 * 10 ** (level / 20) / 5,
            make_silence(pause + 0.2),
        ]
    audio = np.concatenate(parts).astype(np.float32)
    covered = np.zeros(len(audio), int)
    for segment in find_speech_segments([audio], max_seconds):
        assert segment.seconds <= max_seconds
        covered[segment.start : segment.start + len(segment.samples)] += 1
    assert covered.max() == 1
    assert covered[np.abs(audio) > 0.004].all()


def test_low_frequency_noise_does_not_shift_timestamps(model, clips):
    audio = np.concatenate([clips[0].samples, make_silence(1), clips[2].samples])
    time = np.arange(len(audio)) / SECOND
    rumble = np.sin(2 * np.pi * 25 * time) * np.sin(np.pi * time) ** 2 * audio.std()
    clean, noisy = (
        np.array([chunk["timestamp"] for chunk in transcribe_long(model, samples)["chunks"]])
        for samples in (audio, (audio + rumble).astype("f"))
    )
    assert np.abs(noisy - clean).max() < 0.1


def test_non_speech_produces_no_hallucinations(model):
    time, noise = np.arange(5 * SECOND) / SECOND, np.random.default_rng(0).normal(size=5 * SECOND)
    for samples in (
        0 * time,
        noise / 10,
        np.cumsum(noise) / 999,
        np.sin(377 * time) / 3,
        0 * time + 0.2,
    ):
        assert transcribe_long(model, samples.astype("f")) == {"text": "", "chunks": []}


def test_short_inputs_and_boundary_lengths_give_valid_timestamps(model, clips):
    speech = np.resize(clips[0].samples[4000:], 30 * SECOND + 1)
    for length in range(2001):
        result = transcribe_long(model, speech[:length])
        assert [chunk["text"] for chunk in result["chunks"]] == result["text"].split()
        times = [time for chunk in result["chunks"] for time in chunk["timestamp"]]
        assert (np.diff([0, *times, length / SECOND]) >= 0).all()
        assert length >= 895 or not times
        frames = ((((length - 127) // 64 + 1 - 7) // 3 + 1 - 3) // 2) + 1
        shapes = [row.shape for row in model.decode(speech[:length], 1).attention]
        assert shapes == ([(6 * 8, frames)] if length >= 895 else [])
    for length in (0, 894, 895, 896, 1278, 1279, 148350, 148351, 480000, 480001):
        for method in ("calibrated", "whisper"):
            chunks = transcribe_long(model, speech[:length], method=method)["chunks"]
            assert all(chunk["timestamp"][1] <= length / SECOND + 0.001 for chunk in chunks)
            assert chunks or length < SECOND


def test_max_chunk_sec_above_30_is_respected(model, clips):
    speech = np.resize(clips[0].samples[4000:-8000], 36 * SECOND)
    durations = []

    class DurationSpy(RepeatingModel):
        def decode(self, samples, max_new_tokens, stopping_criterion):
            durations.append(len(samples) / SECOND)
            return Decoded()

    transcribe_long(DurationSpy(model, 0), speech)
    assert max(durations) <= 30
    transcribe_long(DurationSpy(model, 0), speech, max_chunk_sec=60)
    assert max(durations) == 36


def make_one_hot_rows(frames):
    return [np.eye(400)[frame][None] for frame in frames]


@given(st.integers(1, 30))
def test_repetition_is_detected_only_if_attention_does_not_advance(period):
    pattern, copies = list(range(10, 10 + period)), 2 + 12 // period
    tokens, detector = pattern * copies, RepetitionDetector(AlignmentHeads(), 0.024)
    assert not detector(tokens, make_one_hot_rows(range(0, 4 * len(tokens), 4)))
    assert detector(tokens, make_one_hot_rows(list(range(0, 4 * period, 4)) * copies))


def test_spoken_repetitions_are_not_truncated(model):
    result = transcribe_long(model, load_audio(Path(__file__).with_name("synthetic-no.opus")))
    assert normalize_text(result["text"]).startswith("i said no no no no ")
    assert "truncated" not in result


class RepeatingModel:
    """Wraps `model`, and emits a repetition loop on segments longer than `min_repeat_seconds`."""

    def __init__(self, model, min_repeat_seconds):
        self.model, self.min_repeat_seconds = model, min_repeat_seconds

    def __getattr__(self, name):
        return getattr(self.model, name)

    def to_single_threaded(self):
        return self

    def decode_batch(self, requests):
        return [self.decode(*request) for request in requests]

    def decode(self, samples, max_new_tokens, stopping_criterion):
        decoded = self.model.decode(samples, max_new_tokens, stopping_criterion)
        if len(samples) <= self.min_repeat_seconds * SECOND or not decoded.tokens:
            return decoded
        repeated = Decoded(reached_eos=False)
        for step in range(max_new_tokens):
            repeated.tokens.append(decoded.tokens[step % min(5, len(decoded.tokens))])
            repeated.top_probabilities.append({repeated.tokens[-1]: 1})
            repeated.attention.append(decoded.attention[step % min(5, len(decoded.tokens))])
            if stopping_criterion(repeated.tokens, repeated.attention):
                break
        return repeated


def test_repeating_segment_is_bisected_before_it_is_marked_truncated(model, clips):
    audio = np.concatenate([clips[0].samples, clips[2].samples])
    result = transcribe_long(RepeatingModel(model, 7), audio)
    assert "truncated" not in result
    assert compute_error_rate([f"{clips[0].text} {clips[2].text}"], [result["text"]]) < 0.1
    truncated = transcribe_long(RepeatingModel(model, 0), audio)
    assert truncated["truncated"]
    assert len(truncated["chunks"]) < 40
    assert transcribe_long(RepeatingModel(model, 7), audio, method="whisper")["truncated"]


def test_the_published_methods_trim_only_on_request(model, clips):
    audio = np.concatenate([make_silence(1), clips[0].samples])
    untrimmed, trimmed = (
        transcribe_long(model, audio, method="whisper", trim=t) for t in (False, True)
    )
    assert untrimmed["chunks"][0]["timestamp"][0] == 0
    assert trimmed["chunks"][0]["timestamp"][0] > 1


def test_script_runs_standalone_on_the_published_bundle_layout(fast_bundle, clips, tmp_path):
    for name in ("tokens.txt", "moonshine_timestamps.py", "test.wav"):
        shutil.copy(fast_bundle / name, tmp_path)
    for name, mask in (
        ("encoder_model.ort", "attention_mask"),
        ("decoder_with_attention.ort", "encoder_attention_mask"),
    ):
        graph = load_graph(fast_bundle / name)
        graph.graph.inputs.append(make_value(mask, ir.DataType.INT64, ["batch", "samples"]))
        save_ort(graph, tmp_path / name)
    launcher = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['moonshine_export', 'torch', 'onnx', "
        "'huggingface_hub'])); del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    script = [sys.executable, "-c", launcher, tmp_path / "moonshine_timestamps.py"]
    assert json.loads(run(tmp_path / "test.wav", program=script).stdout)["text"] == clips[0].text


def test_the_script_outside_a_bundle_downloads_the_spanish_one(fast_bundle, hub, tmp_path):
    hub.add(
        "ipsilondev/moonshine-attention-ort-es",
        {p.name: p.read_bytes() for p in fast_bundle.iterdir() if p.is_file()},
    )
    script = [
        sys.executable,
        shutil.copy(fast_bundle / "moonshine_timestamps.py", tmp_path),
        fast_bundle / "test.wav",
    ]
    assert "--model-dir" in run(program=script, env=hub.env, status=2).stderr
    result = run("--lang", "es", program=script, env=hub.env)
    assert "ipsilondev/moonshine-attention-ort-es" in result.stderr
    assert result.stdout == run("transcribe", fast_bundle, fast_bundle / "test.wav").stdout


def test_moonshine_method_matches_moonshine_voice(fast_bundle, model, clips):
    from moonshine_voice import ModelArch, Transcriber

    with Transcriber(fast_bundle, ModelArch.TINY, options={"word_timestamps": "true"}) as sdk:
        audio = np.append(clips[0].samples, make_silence(1))
        lines = sdk.transcribe_without_streaming(audio.tolist(), SECOND).lines
    line = max(lines, key=lambda line: len(line.text))
    samples = np.array(line.audio_data, np.float32)
    actual = transcribe_long(model, samples, method="moonshine")["chunks"]
    assert [chunk["text"] for chunk in actual] == [word.word for word in line.words]
    expected = np.array([(word.start, word.end) for word in line.words]) - line.start_time
    np.testing.assert_allclose([chunk["timestamp"] for chunk in actual], expected, atol=0.03)


def test_word_timestamps_are_within_50_ms_on_the_bundled_clips(model, clips):
    """A regression test, not an accuracy measurement: these clips selected the alignment heads."""
    timed_clips = [clip for clip in clips if clip.words][::3]
    chunks = (transcribe_long(model, clip.samples)["chunks"] for clip in timed_clips)
    errors = np.concatenate(
        list(map(compute_boundary_errors, (c.words for c in timed_clips), chunks, strict=True))
    )
    assert len(errors) > 50 and np.abs(errors).mean() < 0.04 and abs(np.median(errors)) < 0.02


@needs_shared
def test_calibrated_method_has_lower_timestamp_error_than_whisper(model):
    clips = find_clips([SHARED / "speech/word-times"])[::4]

    def compute_mean_error(method):
        chunks = (transcribe_long(model, clip.samples, method=method)["chunks"] for clip in clips)
        errors = map(compute_boundary_errors, (clip.words for clip in clips), chunks, strict=True)
        return np.abs(np.concatenate(list(errors))).mean()

    assert compute_mean_error("calibrated") < 0.6 * compute_mean_error("whisper")
