"""Robustness to transients, music and segment cuts; word confidence; subtitle breaks."""

import numpy as np
import pytest

from moonshine_export.bench import conditions
from moonshine_export.bench.conditions import compute_auroc
from moonshine_export.runtime.audio.segments import find_speech_segments
from moonshine_export.runtime.audio.vad import suppress_transients
from moonshine_export.runtime.decoding import Decoded
from moonshine_export.runtime.text.subtitles import build_cues
from moonshine_export.runtime.text.words import Word, attach_punctuation, make_chunk
from moonshine_export.runtime.transcript import calibrated, transcribe_long
from moonshine_export.runtime.transcript.to_files import print_warnings
from moonshine_export.validate.clips import add_noise
from moonshine_export.validate.scoring import compute_error_rate, match_words
from support.media import SECOND, make_silence


def test_transients_are_attenuated_and_speech_is_unchanged(clips):
    for clip in clips[:6]:
        assert np.array_equal(suppress_transients(clip.samples), clip.samples)
        noisy = conditions.add_transients(clip.samples, np.random.default_rng(0), -45)
        assert np.abs(suppress_transients(noisy)).max() < np.abs(noisy).max() / 5


def test_wer_with_transients_is_no_worse_than_published_method(model, clips):
    rng = np.random.default_rng(0)
    noisy = [conditions.add_transients(clip.samples, rng, -50, period=3) for clip in clips[:6]]
    calibrated_wer, published_wer = (
        compute_error_rate(
            [clip.text for clip in clips[:6]],
            [transcribe_long(model, samples, method=method)["text"] for samples in noisy],
        )
        for method in ("calibrated", "whisper")
    )
    assert calibrated_wer <= published_wer + 0.01


@pytest.mark.parametrize(
    "synthesize",
    [conditions.synthesize_claps, conditions.synthesize_typing, conditions.synthesize_music],
)
def test_non_speech_audio_gives_no_words(model, synthesize):
    for seed in range(2):
        samples = synthesize(np.random.default_rng(seed))[: 10 * SECOND]
        assert transcribe_long(model, samples)["chunks"] == []


def test_repetition_in_short_music_segment_is_removed(model):
    repetition = Decoded(
        [4000] * 4,
        [np.ones((48, 9), "f")] * 4,
        top_probabilities=[{4000: 1.0}] * 4,
        reached_eos=False,
    )
    result = calibrated.build_segment_result(model, repetition, make_silence(0.3) + 0.1, 0)
    music = conditions.synthesize_music(np.random.default_rng(0))
    segment, *_ = find_speech_segments([music], 30)
    assert result.text
    assert calibrated._drop_hallucinations([result], segment)[0].text == ""


def test_untranscribed_speech_is_reported_with_its_span(model, clips, monkeypatch, capsys):
    monkeypatch.setattr(model, "decode_batch", lambda requests: [Decoded() for _ in requests])
    transcript = transcribe_long(model, np.concatenate([make_silence(65), clips[0].samples]))
    ((start, end),) = transcript["untranscribed"]
    assert (start, end) == pytest.approx((65, 65 + len(clips[0].samples) / SECOND), abs=0.7)
    print_warnings("a.wav", transcript)
    assert "no text at 1:0" in capsys.readouterr().err


def test_segment_cut_does_not_insert_a_sentence_break(model, clips):
    def count_periods(clip, **options):
        words = transcribe_long(model, clip.samples, **options)["text"].split()
        return sum(word.endswith(".") for word in words[:-1])

    longest = sorted(clips, key=lambda clip: -len(clip.samples))[:6]
    extra = [count_periods(clip, max_chunk_sec=4) - count_periods(clip) for clip in longest]
    assert sum(extra) <= 1


def test_incorrect_words_have_lower_confidence(model, clips):
    rng, correct, incorrect = np.random.default_rng(0), [], []
    for clip in clips[:8]:
        chunks = transcribe_long(model, add_noise(clip.samples, rng, 5).astype("f"))["chunks"]
        matched = {j for _, j in match_words(clip.text.split(), [c["text"] for c in chunks])}
        for index, chunk in enumerate(chunks):
            (correct if index in matched else incorrect).append(chunk["confidence"])
    assert 0 <= min(correct + incorrect) <= max(correct + incorrect) <= 1
    assert compute_auroc(correct, incorrect) > 0.8
    assert compute_auroc([1, 2], [1, 3]) == (0.5 + 0 + 1 + 0) / 4


def build_cue_lines(text):
    words = [make_chunk(word, 0.2 * i, 0.2 * i + 0.2) for i, word in enumerate(text.split())]
    return [cue.lines for cue in build_cues(words)]


@pytest.mark.parametrize(
    "text",
    ["They all flew to the U.K. Parliament today.", "We will meet you at nine a.m. on Monday."],
)
def test_initials_do_not_end_a_cue(text):
    assert len(build_cue_lines(text)) == 1


def test_no_line_ends_on_an_article():
    lines = build_cue_lines("Everybody slowly passed the windows without looking inside")
    assert lines == [["Everybody slowly passed", "the windows without looking inside"]]


def test_speaker_dash_attaches_to_the_next_word():
    words = [Word(text, 0, 0) for text in ["-", "Ready?", "-", "Yes", "-", "nearly."]]
    assert [word.text for word in attach_punctuation(words)] == ["- Ready?", "- Yes -", "nearly."]
