import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.runtime.alignment.dtw import compute_dtw_path, compute_published_scores
from moonshine_export.runtime.alignment.word_timestamps import Aligner
from moonshine_export.runtime.decoding import AlignmentHeads, Decoded
from moonshine_export.runtime.text.tokens import Tokens
from moonshine_export.runtime.text.words import attach_punctuation, group, split_words
from moonshine_export.upstream.tokenizer import build_tokenizer_bin, build_tokens_txt

PIECES = ["▁no", "▁sí", "s", ",", "▁", "▁¿", "?", "▁-", "日本", "語", "。", "「", "」", "abc"]
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens.txt"
    byte_pieces = [bytes([byte]) for byte in range(256)]
    pieces = [b"<unk>", b"<s>", b"</s>", *byte_pieces, *map(str.encode, PIECES)]
    path.write_bytes(build_tokens_txt(pieces))
    return Tokens(path)


def encode_pieces(*pieces):
    """Pieces outside the vocabulary fall back to their bytes."""
    return [
        i
        for p in pieces
        for i in ([259 + PIECES.index(p)] if p in PIECES else [3 + b for b in p.encode()])
    ]


def compute_reference_dtw_path(cost):
    row_count, frame_count = cost.shape
    total, predecessors = {(-1, -1): 0}, {}
    for row in range(row_count):
        for frame in range(frame_count):
            candidates = [(row - 1, frame - 1), (row - 1, frame), (row, frame - 1)]
            predecessors[row, frame] = min(candidates, key=lambda cell: total.get(cell, np.inf))
            total[row, frame] = cost[row, frame] + total.get(predecessors[row, frame], np.inf)
    path = [(row_count - 1, frame_count - 1)]
    while path[-1] != (0, 0):
        path.append(predecessors[path[-1]])
    row_frames = [[f for r, f in path if r == row] for row in range(row_count)]
    return [list(map(min, row_frames)), list(map(max, row_frames))]


@given(SEEDS, st.integers(1, 8), st.integers(1, 12))
def test_dtw_matches_naive_recurrence_including_ties(seed, row_count, frame_count):
    cost = np.random.default_rng(seed).integers(-2, 3, (row_count, frame_count)).astype(np.float32)
    assert [part.tolist() for part in compute_dtw_path(cost)] == compute_reference_dtw_path(cost)


@given(SEEDS, st.integers(4, 20))
def test_median_filter_uses_reflect_padding(seed, frame_count):
    row = np.random.default_rng(seed).random(frame_count)
    padded = np.pad((row - row.mean()) / row.std(), 3, mode="reflect")
    expected = [np.median(padded[start : start + 7]) for start in range(frame_count)]
    np.testing.assert_allclose(compute_published_scores(row[None, None], "moonshine")[0], expected)


@given(SEEDS, st.lists(st.sampled_from([*PIECES, "é", "漢"]), max_size=25), st.integers(900, 20000))
def test_word_spans_are_ordered_nonempty_and_in_bounds(vocabulary, seed, pieces, length):
    rng, tokens = np.random.default_rng(seed), encode_pieces(*pieces)
    noise = rng.normal(size=length)
    samples = (noise * rng.choice([0, 1], length // 800 + 1).repeat(800)[:length]).astype("f")
    rows = list(rng.dirichlet(np.full(length // 384, 0.1), (len(tokens), 4)))
    aligner = Aligner(vocabulary, Decoded(tokens, rows), samples, 0.024)
    times = aligner.compute_word_times(AlignmentHeads((1, 2), rng.uniform(-0.1, 0.1)))
    assert len(times) == len(aligner.words)
    assert (times[:, 1] > times[:, 0]).all()
    assert (np.diff([0, *times.ravel(), length / 16000]) > -1e-9).all()


def test_word_spans_exclude_pauses(vocabulary):
    noise = np.random.default_rng(0).normal(size=48000).astype("f")
    samples = noise * np.repeat([0, 1, 0, 0, 1, 0], 8000).astype("f")
    attention = [0.2, 0.8, 0, 0, 0, 0], [0, 0, 0.2, 0.2, 0.6, 0]
    rows = [np.repeat(weights, 25)[None] / 25 for weights in attention]
    aligner = Aligner(vocabulary, Decoded(encode_pieces("▁no", "▁sí"), rows), samples, 0.02)
    times = aligner.compute_word_times(AlignmentHeads())
    np.testing.assert_allclose(times, [[0.5, 1], [2, 2.5]], atol=0.06)


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (["▁no", ",", "▁sí", "s", "?"], ["no,", "sís?"]),
        (["▁no", "▁¿", "▁sí", "?"], ["no", "¿ sí?"]),
        (["▁no", "▁¿", "s", "é", "▁-"], ["no", "¿sé -"]),
        (["▁", "日本", "語", "。", "「", "漢", "」", "abc"], ["日", "本", "語。", "「漢」", "abc"]),
        ([",", "▁-"], []),
    ],
)
def test_punctuation_attaches_to_adjacent_word(vocabulary, pieces, words):
    tokens = encode_pieces(*pieces)
    actual = attach_punctuation(split_words(vocabulary, tokens, per_character=True))
    assert [word.text for word in actual] == words


def test_multibyte_character_spans_all_its_byte_tokens(vocabulary):
    spans = [(second, second + 1) for second in range(4)]
    assert group(vocabulary, encode_pieces("漢", "日本"), spans, "chars") == [
        {"text": "漢", "timestamp": [0, 3]},
        {"text": "日", "timestamp": [3, 3.5]},
        {"text": "本", "timestamp": [3.5, 4]},
    ]
    assert group(vocabulary, encode_pieces("漢", "日本"), spans, "words") == [
        {"text": "漢日本", "timestamp": [0, 4]}
    ]


@given(st.lists(st.binary(max_size=300), min_size=3, max_size=20))
def test_tokens_txt_and_tokenizer_bin_round_trip(tmp_path_factory, pieces):
    directory = tmp_path_factory.getbasetemp()
    (directory / "tokenizer.bin").write_bytes(build_tokenizer_bin(pieces))
    (directory / "tokens.txt").write_bytes(build_tokens_txt(pieces).replace(b"\n", b"\r\n"))
    assert Tokens(directory / "tokenizer.bin").pieces == pieces
    assert Tokens(directory / "tokens.txt").pieces == pieces
