"""For every tokenizer type, the token files must decode to the same text as `tokenizers`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from moonshine_export import MoonshineError
from moonshine_export.runtime.text.tokens import Tokens
from moonshine_export.runtime.text.words import split_words
from moonshine_export.upstream.tokenizer import build_tokenizer_bin, read_tokenizer
from support.trained_model import train_bpe_tokenizer

TEXT = "You don't know the señor of 東京, do you?"
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "[PAD]"]


def train_tokenizer(model, pre_tokenizer, decoder, trainer, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator(
        [TEXT] * 3, trainer(special_tokens=SPECIAL_TOKENS, show_progress=False, **options)
    )
    return tokenizer


def train_byte_level():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    parts = (models.BPE(), pre_tokenizers.ByteLevel(), decoders.ByteLevel(), trainers.BpeTrainer)
    return train_tokenizer(*parts, initial_alphabet=alphabet)


def train_unigram():
    parts = (pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.UnigramTrainer)
    return train_tokenizer(models.Unigram(), *parts, unk_token="<unk>")


@pytest.fixture(scope="module", params=[train_bpe_tokenizer, train_byte_level, train_unigram])
def tokenizer_pair(request, tmp_path_factory):
    directory, backend = tmp_path_factory.mktemp("tokenizer"), request.param()
    backend.save(str(directory / "tokenizer.json"))
    pieces = read_tokenizer(directory / "tokenizer.json").pieces
    (directory / "tokenizer.bin").write_bytes(build_tokenizer_bin(pieces))
    return backend, Tokens(directory / "tokenizer.bin")


@given(st.lists(st.sampled_from(TEXT.split()), max_size=9))
def test_text_and_words_round_trip(tokenizer_pair, words):
    backend, tokens = tokenizer_pair
    ids = [1, *backend.encode(" ".join(words)).ids, backend.token_to_id("[PAD]") or 2]
    assert tokens.text(ids) == backend.decode(ids).strip() == " ".join(words)
    assert [word.text for word in split_words(tokens, ids, per_character=False)] == words


def test_token_file_with_undecoded_pieces_is_reported(tmp_path):
    backend = train_byte_level()
    backend.save(str(tmp_path / "tokenizer.json"))
    raw_pieces = [backend.id_to_token(index).encode() for index in range(backend.get_vocab_size())]
    (tmp_path / "tokenizer.bin").write_bytes(build_tokenizer_bin(raw_pieces))
    tokenizer = read_tokenizer(tmp_path / "tokenizer.json")
    mismatch = tokenizer.find_file_mismatch(tmp_path / "tokenizer.bin")
    assert "tokenizer.bin differs" in mismatch and ", expected" in mismatch


def test_unsupported_or_invalid_tokenizer_is_rejected(tmp_path):
    parts = (pre_tokenizers.Whitespace(), decoders.WordPiece(), trainers.WordPieceTrainer)
    tokenizer = train_tokenizer(models.WordPiece(unk_token="<unk>"), *parts)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(MoonshineError, match="cannot be written as Moonshine's token files"):
        read_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(MoonshineError, match="is not a tokenizer"):
        read_tokenizer(tmp_path / "tokenizer.json")
