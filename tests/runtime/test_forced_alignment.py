"""Forced alignment of a reference transcript."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export import align_text
from moonshine_export.runtime.alignment.coarse import align_words, find_matches
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.runtime.files import read_text
from moonshine_export.runtime.text.reference_text import ReferenceText
from moonshine_export.runtime.text.subtitles import format_srt, format_vtt
from moonshine_export.runtime.text.tokens import GreedyTokenizer
from moonshine_export.runtime.text.words import make_chunk
from support.media import SECOND, make_silence, write_media
from support.programs import run

UNSPOKEN = "Purple zebras juggle frozen mangoes beneath twelve crooked chimneys."
word_lists = st.lists(st.sampled_from("abcdefg"), max_size=80)


@given(word_lists, word_lists)
def test_matches_are_equal_words_in_increasing_order(reference, hypothesis):
    matches = find_matches(reference, hypothesis)
    assert all(reference[i] == hypothesis[j] for i, j in matches)
    assert all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(matches))
    assert find_matches(reference, reference) == [(i, i) for i in range(len(reference))]


@given(st.integers(0, 2**32))
def test_misrecognized_words_keep_their_position(seed):
    rng = np.random.default_rng(seed)
    reference = [f"word{number}" for number in rng.integers(40, size=120)]
    hypothesis = [
        make_chunk(f"{word}s" if rng.random() < 0.2 else word, i, i + 0.9)
        for i, word in enumerate(reference)
    ]
    aligned = align_words(reference, hypothesis, lambda start, end: end - start, len(reference))
    matched = [word for word in aligned if word.reference_index is not None]
    assert [word.reference_index for word in matched] == list(range(len(reference)))
    assert max(abs(word.start - word.reference_index) for word in matched) <= 3


@given(st.lists(st.text("ab<>&{}/-1", min_size=1, max_size=6).map("x{}".format), min_size=1))
def test_formatted_subtitles_parse_to_the_same_words(words):
    transcript = {"chunks": [make_chunk(word, i, i + 0.5) for i, word in enumerate(words)]}
    for subtitles in (format_srt(transcript), format_vtt(transcript)):
        assert ReferenceText.parse(subtitles).words == words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_subtitles_parse_with_any_encoding_and_newline(tmp_path, encoding, newline):
    text = "WEBVTT\n\nNOTE no words\n\n00:01.000 --> 00:02.000\n<i>Café</i> [door]\nis open\n"
    (tmp_path / "a.vtt").write_text(text, encoding, newline=newline)
    assert ReferenceText.parse(read_text(tmp_path / "a.vtt", 1000)).words == ["Café", "is", "open"]


def test_nfc_and_nfd_text_give_the_same_tokens(model):
    tokenizer = GreedyTokenizer(model.tokens)
    tokens = tokenizer.encode("cafe\u0301s", follows_space=True, max_length=2)
    assert tokens == tokenizer.encode("caf\u00e9s", follows_space=True, max_length=2)
    assert model.tokens.text(tokens) == "caf\u00e9s"


@pytest.fixture(scope="module")
def recording(clips):
    """Four concatenated clips: the samples, and each clip's words with reference timestamps."""
    parts, sentences = [], []
    for clip in clips[8:12]:
        offset = sum(map(len, parts)) / SECOND
        sentences.append([(w.text, offset + w.start, offset + w.end) for w in clip.words])
        parts += [clip.samples, make_silence(0.6)]
    return np.concatenate(parts), sentences


def join_sentences(*sentences):
    return " ".join(" ".join(word for word, *_ in sentence) + "." for sentence in sentences)


def compute_time_errors(chunks, *sentences):
    expected = [times for sentence in sentences for _, *times in sentence]
    return np.abs(np.array([chunk["timestamp"] for chunk in chunks]) - expected)


def test_every_word_is_aligned_and_keeps_its_reference_text(model, recording):
    audio, sentences = recording
    text = join_sentences(*sentences).upper().replace("OU", "OO")
    result = align_text(model, audio, text)
    assert [chunk["text"] for chunk in result["chunks"]] == text.split()
    assert compute_time_errors(result["chunks"], *sentences).mean() < 0.05
    assert set(result) == {"text", "chunks"}


def test_unspoken_sentence_is_marked_and_shifts_no_timestamp(model, recording):
    audio, sentences = recording
    text = f"{join_sentences(*sentences[:2])} {UNSPOKEN} {join_sentences(*sentences[2:])}"
    chunks = align_text(model, audio, text)["chunks"]
    assert [chunk["text"] for chunk in chunks if chunk.get("unspoken")] == UNSPOKEN.split()
    spoken = [chunk for chunk in chunks if not chunk.get("unspoken")]
    assert compute_time_errors(spoken, *sentences).max() < 0.3


def test_omitted_sentence_is_reported_and_shifts_no_timestamp(model, recording):
    audio, (first, skipped, *rest) = recording
    result = align_text(model, audio, join_sentences(first, *rest))
    assert compute_time_errors(result["chunks"], first, *rest).max() < 0.3
    (span,) = result["untranscribed"]
    assert span == pytest.approx([skipped[0][1], skipped[-1][2]], abs=0.3)


@pytest.mark.parametrize(("text", "message"), [(UNSPOKEN, "does not match"), (" ", "no words")])
def test_unrelated_or_empty_reference_is_rejected(model, recording, text, message):
    with pytest.raises(MoonshineError, match=message):
        align_text(model, recording[0], text)


def test_cli_and_script_resynchronize_subtitles(fast_bundle, recording, tmp_path):
    audio, sentences = recording
    audio_path = write_media(tmp_path / "talk.flac", "flac", [(0, audio)])
    lines = [f"<i>{join_sentences(sentence)}</i>" for sentence in sentences]
    srt_path = tmp_path / "late.srt"
    srt_path.write_text("".join(f"1\n01:00:00,000 --> 01:00:01,000\n{line}\n\n" for line in lines))
    result = json.loads(run("align", fast_bundle, audio_path, srt_path).stdout)
    starts = [cue["timestamp"][0] for cue in result["cues"]]
    assert starts == pytest.approx([sentence[0][1] for sentence in sentences], abs=0.15)
    script = [sys.executable, fast_bundle / "moonshine_timestamps.py"]
    output = run(audio_path, "--align", srt_path, "--format", "srt", program=script).stdout
    assert output == format_srt(result)
    assert output.splitlines()[2::4] == lines
    message = run("align", fast_bundle, audio_path, srt_path, "-o", srt_path, status=2).stderr
    assert "would replace" in message
