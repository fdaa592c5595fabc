"""Batched decoding must be batch-invariant, and must preserve the order of the segments."""

import types
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export import MoonshineError, TranscriptionOptions, open_export, transcribe_long
from moonshine_export.runtime.decoding import (
    DecodeRequest,
    Prediction,
    decode_batch_greedily,
    decode_greedily,
)
from moonshine_export.runtime.transcript.parallel import Recordings, map_in_batches
from moonshine_export.runtime.transcript.results import build_transcript


def predict_next_token(seed, tokens):
    value = zlib.crc32(bytes(tokens), seed) % 21
    return 2 if value == 20 else 3 + value % 4


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 30), st.booleans()), max_size=9))
def test_batched_greedy_decoding_equals_unbatched_decoding(cases):
    def has_repeat(tokens, _rows):
        return tokens[-2:] == [3, 3]

    requests = [DecodeRequest(seed, n, has_repeat if stops else None) for seed, n, stops in cases]
    caches = [(request.samples, []) for request in requests]

    def predict_batch(tokens, active_indices):
        caches[:] = [caches[index] for index in active_indices]
        for (_, cache), token in zip(caches, tokens, strict=True):
            cache.append(token)
        next_tokens = [predict_next_token(seed, cache) for seed, cache in caches]
        return Prediction(next_tokens, [len(cache) for _, cache in caches])

    def decode_single(seed, max_new_tokens, stopping_criterion):
        cache = []

        def predict(tokens, _position):
            cache.extend(tokens)
            return Prediction([predict_next_token(seed, cache)], [len(cache)])

        return decode_greedily(predict, max_new_tokens, stopping_criterion)

    expected = [decode_single(*request) for request in requests]
    assert decode_batch_greedily(predict_batch, requests) == expected


@given(st.lists(st.integers(1, 30), max_size=90), st.integers(1, 8), st.integers(1, 4))
def test_batching_preserves_order_and_limits_batch_duration(lengths, batch_size, threads):
    results, batches = run_batches(lengths, batch_size, threads)
    assert results == list(range(len(lengths)))
    for batch in (batch for batch in batches if len(batch) > 1):
        assert len(batch) <= batch_size and sum(batch) - batch[-1] / 2 <= sum(lengths) / threads


@given(st.integers(1, 8), st.integers(1, 4))
def test_equal_segments_are_split_evenly_across_workers(segments_per_worker, threads):
    _, batches = run_batches([5] * segments_per_worker * threads, 8, threads)
    assert batches == [[5] * segments_per_worker] * threads


def run_batches(lengths, batch_size, threads):
    model = types.SimpleNamespace(
        batch_size=batch_size, threads=threads, to_single_threaded=lambda: model
    )
    segments = [types.SimpleNamespace(seconds=n, index=index) for index, n in enumerate(lengths)]
    batches = []

    def run_batch(_model, batch):
        batches.append([segment.seconds for segment in batch])
        return [segment.index for segment in batch]

    return list(map_in_batches(run_batch, model, iter(segments))), batches


def test_decode_batch_is_bitwise_batch_invariant(model, clips):
    waveforms = [clips[0].samples, clips[1].samples[:900], np.tile(clips[2].samples, 3)]
    waveforms += [clips[3].samples[:100], clips[4].samples / 50]
    requests = [DecodeRequest(audio, 40) for audio in waveforms]
    assert model.batch_size > 1
    for request, actual in zip(requests, model.decode_batch(requests), strict=True):
        (expected,) = model.decode_batch([request])
        assert (actual.tokens, actual.reached_eos) == (expected.tokens, expected.reached_eos)
        assert actual.top_probabilities == expected.top_probabilities
        assert np.array_equal(actual.attention, expected.attention)
    assert model.tokens.text(model.decode_batch(requests)[0].tokens) == clips[0].text


def test_shared_batches_isolate_results_and_errors_by_recording(model, clips, monkeypatch):
    def read_truncated():
        yield clips[2].samples
        raise MoonshineError("truncated")

    waveforms = [clips[0].samples, np.zeros(999, "f"), None, clips[1].samples, np.zeros(0, "f")]
    blocks = (read_truncated() if audio is None else [audio] for audio in waveforms)
    recordings = Recordings(model, blocks, TranscriptionOptions())
    for index, audio in enumerate(waveforms):
        if audio is None:
            with pytest.raises(MoonshineError, match="truncated"):
                build_transcript(recordings.iter_results(index))
        else:
            assert build_transcript(recordings.iter_results(index)) == transcribe_long(model, audio)

    monkeypatch.setattr(model, "decode_batch", lambda _: 1 / 0)
    recordings = Recordings(model, [[clips[0].samples]] * 2, TranscriptionOptions())
    for index in range(2):
        with pytest.raises(ZeroDivisionError):
            build_transcript(recordings.iter_results(index))


def test_transcript_is_independent_of_thread_count(fast_bundle, clips):
    audio = np.concatenate([np.pad(clip.samples, (0, 40000)) for clip in clips[:12]])
    expected, actual = (transcribe_long(open_export(fast_bundle, threads=n), audio) for n in (1, 3))
    assert actual == expected
    assert expected["text"].startswith(clips[0].text)
