import contextlib
import json
import signal
import subprocess
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export import TranscriptionOptions
from moonshine_export.runtime.decoding import Prediction, decode_greedily
from moonshine_export.runtime.streaming.live import LiveTranscriber
from moonshine_export.runtime.streaming.model import StreamingModel
from moonshine_export.runtime.text import tokens
from support.programs import PROGRAM, run


class HashingDecoder:
    """Predicts from a hash of all cached tokens, so one stale cache entry changes the output."""

    def __init__(self, seed, block_size):
        self.seed, self.block_size, self.cache, self.call_count = seed, block_size, [], 0

    def __call__(self, tokens, position):
        assert len(tokens) <= self.block_size and position <= len(self.cache)
        self.cache[position:], self.call_count = tokens, self.call_count + 1
        ends = range(position + 1, len(self.cache) + 1)
        values = [zlib.crc32(bytes(self.cache[:end]), self.seed) % 41 for end in ends]
        return Prediction([2 if value == 40 else 3 + value % 6 for value in values], list(ends))


@given(st.integers(0, 999), st.integers(1, 16), st.integers(0, 60), st.data())
def test_speculative_decoding_equals_greedy_decoding(seed, block_size, max_new_tokens, data):
    expected = decode_greedily(HashingDecoder(seed, 1), max_new_tokens)
    draft, noise = list(expected.tokens), st.lists(st.integers(2, 9), max_size=5)
    for start, length, inserted in data.draw(
        st.lists(st.tuples(st.integers(0, 40), st.integers(0, 60), noise), max_size=4)
    ):
        draft[start : start + length] = inserted
    assert (
        decode_greedily(HashingDecoder(seed, block_size), max_new_tokens, None, block_size, draft)
        == expected
    )


def test_draft_resynchronizes_after_a_substitution():
    targets, calls = [*range(10, 40), 2], []

    def predict(tokens, position):
        calls.append(position)
        return Prediction([*targets, *[2] * 16][position : position + len(tokens)])

    draft = [*targets[:5], 77, 78, *targets[6:-1]]
    assert decode_greedily(predict, 99, None, 16, draft).tokens == targets[:-1]
    assert len(calls) <= 4


@pytest.fixture(scope="module")
def audio(clips):
    return np.concatenate(
        [part for clip in clips[:3] for part in (clip.samples, np.zeros(20000, "f"))]
    )


def collect_updates(directory, blocks, **options):
    live = LiveTranscriber(StreamingModel(directory), TranscriptionOptions(**options))
    return [update for audio_block in blocks for update in live.push(audio_block)] + live.finish()


def test_updates_are_independent_of_contract_and_block_size(
    anira_export, fast_export, audio, clips
):
    cuts = np.sort(np.random.default_rng(0).integers(len(audio), size=300))
    updates = collect_updates(fast_export, np.split(audio, cuts))
    expected = [(u.text, u.start, u.is_final) for u in collect_updates(anira_export, [audio])]
    assert [(u.text, u.start, u.is_final) for u in updates] == expected
    finals = [update for update in updates if update.is_final]
    assert [update.text for update in finals] == [clip.text for clip in clips[:3]]
    word_counts = [len(clip.text.split()) for clip in clips[:3]]
    assert [len(update.words) for update in finals] == word_counts
    assert len(updates) > 20


def test_segments_of_continuous_speech_cover_every_sample(fast_export, clips):
    speech = np.resize(clips[0].samples[4000:-8000], 40 * 16000 + 123)
    results = [
        update.passage for update in collect_updates(fast_export, [speech]) if update.is_final
    ]
    ends = np.cumsum([len(result.samples) for result in results])
    assert [round(result.start_seconds * 16000) for result in results] == [0, *ends[:-1]]
    assert len(results) >= 3 and ends[-1] == len(speech)


@pytest.mark.parametrize("seconds", [1, 2.7])
def test_live_respects_max_chunk_sec(fast_export, clips, seconds):
    updates = collect_updates(fast_export, [clips[0].samples], max_chunk_sec=seconds)
    lengths = [len(update.passage.samples) / 16000 for update in updates if update.is_final]
    assert max(lengths) <= seconds and sum(lengths) > 3


def test_live_respects_tokens_per_sec_and_lang(fast_export, clips, monkeypatch):
    def count_early_words(**options):
        return len(collect_updates(fast_export, [clips[0].samples], **options)[3].text.split())

    assert count_early_words(tokens_per_sec=0.5) <= 2 < count_early_words()
    monkeypatch.setitem(tokens._TOKEN_RATES, "xx", 0.5)
    assert count_early_words(lang="xx") <= 2


def test_silence_gives_no_updates(fast_export):
    assert collect_updates(fast_export, [np.zeros(99999, "f")]) == []


def test_finish_after_a_final_update_returns_no_updates(fast_export, clips):
    live, updates = LiveTranscriber(StreamingModel(fast_export)), []
    for chunk in np.split(np.pad(clips[0].samples, (0, 96000))[:96000], 12):
        if not any(update.is_final for update in updates):
            updates += live.push(chunk)
    assert updates[-1].is_final
    assert live.finish() == []


def test_live_reads_pcm_from_stdin(fast_export, audio, clips, tmp_path):
    pcm = (audio * 32767).astype("<i2").tobytes()
    output_path = tmp_path / "transcript.json"
    result = run("transcribe", fast_export, "-", "--live", "-o", output_path, stdin=pcm)
    assert result.stdout.splitlines() == [clip.text for clip in clips[:3]]
    assert result.stderr.startswith("... ")
    assert json.loads(output_path.read_text())["text"] == " ".join(result.stdout.splitlines())


@pytest.mark.parametrize("exit_cause", [signal.SIGTERM, signal.SIGINT, "closed stdout"])
def test_live_saves_final_segments_on_early_exit(fast_export, clips, tmp_path, exit_cause):
    pcm = (np.append(clips[0].samples, np.zeros(48000)) * 32767).astype("<i2").tobytes()
    output_path = tmp_path / "transcript.json"
    command = [*PROGRAM, "transcribe", fast_export, "-", "--live", "-o", output_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(pcm)
        first_line = process.stdout.readline().decode().strip()
        # stdin stays open without data, as with a stalled microphone.
        if exit_cause in signal.valid_signals():
            process.send_signal(exit_cause)
        else:
            process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(pcm)
        assert process.wait(60) == 0
    transcript = json.loads(output_path.read_text())
    assert first_line
    assert transcript["text"].startswith(first_line)
    assert all(0 <= chunk["confidence"] <= 1 for chunk in transcript["chunks"])
