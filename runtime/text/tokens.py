"""Conversion between token ids and text, and the maximum token rates of speech."""

import binascii
import math
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import MoonshineError
from ..files import MAX_JSON_BYTES, AnyPath, read_limited

BOS_ID, EOS_ID = 1, 2
WORD_BOUNDARY = "▁"

# Tokens per second: the published script's rate, and overrides for languages that need more.
DEFAULT_TOKEN_RATE = 13.0
_TOKEN_RATES = {"vi": 20.0}
MAX_DEFAULT_TOKEN_RATE = max(_TOKEN_RATES.values())
# The limit that Moonshine's runtime and anira apply to a streaming model.
STREAMING_TOKEN_RATE = 6.5
MAX_TOKEN_RATE = 100
EXTRA_TOKENS = 10
_MAX_PIECE_BYTES = 48


def get_default_token_rate(language: str) -> float:
    return _TOKEN_RATES.get(language, DEFAULT_TOKEN_RATE)


def get_streaming_token_rate(language: str) -> float:
    """Moonshine's default rate suits only English and Spanish, as its manual says."""
    return STREAMING_TOKEN_RATE if language in ("en", "es") else get_default_token_rate(language)


def parse_token_rate(value: object, language: str) -> float:
    """Return at least the default rate. A script that the tokenizer lacks needs a higher one."""
    return max(_parse_token_rate(value), get_default_token_rate(language))


def get_client_token_rate(config: Mapping[str, Any], language: str) -> float:
    """Return the rate for a streaming client. Stored exports may give 6.5 for any language."""
    rate = _parse_token_rate(config.get("tokens_per_second"))
    return max(rate, get_streaming_token_rate(language))


def _parse_token_rate(value: object) -> float:
    return value if isinstance(value, int | float) and 0 < value <= MAX_TOKEN_RATE else 0


def compute_max_new_tokens(seconds: float, tokens_per_second: float) -> int:
    return math.ceil(seconds * tokens_per_second) + EXTRA_TOKENS


class Tokens:
    """The vocabulary in a tokens.txt or a tokenizer.bin, or the `pieces` of another file."""

    def __init__(self, path: AnyPath, pieces: list[bytes] | None = None) -> None:
        self.pieces = _read_pieces(Path(path)) if pieces is None else pieces
        if len(self.pieces) <= EOS_ID:
            raise MoonshineError(f"{path} has no vocabulary. Export or download it again.")

    def __len__(self) -> int:
        return len(self.pieces)

    def piece(self, token: int) -> bytes:
        """Return a token's bytes, which may be part of a character. Special tokens have none."""
        piece = self.pieces[token] if token < len(self.pieces) else b""
        return b"" if is_special(piece) else piece

    def text(self, tokens: Iterable[int]) -> str:
        return decode_pieces(map(self.piece, tokens))


def is_special(piece: bytes) -> bool:
    return len(piece) > 2 and piece.startswith(b"<") and piece.endswith(b">")


def decode_pieces(pieces: Iterable[bytes]) -> str:
    return b"".join(pieces).decode(errors="ignore").replace(WORD_BOUNDARY, " ").strip()


def _read_pieces(path: Path) -> list[bytes]:
    content = read_limited(path, MAX_JSON_BYTES)
    try:
        return (_parse_tokenizer_bin if path.suffix == ".bin" else _parse_tokens_txt)(content)
    except (ValueError, LookupError) as error:
        raise MoonshineError(f"{path} is corrupt. Export or download it again.") from error


def _parse_tokens_txt(content: bytes) -> list[bytes]:
    rows = (line.rstrip().rpartition(b" ") for line in content.splitlines() if line.strip())
    by_id = {int(index): binascii.a2b_base64(encoded) for encoded, _, index in rows}
    return [by_id[index] for index in range(len(by_id))]


def _parse_tokenizer_bin(content: bytes) -> list[bytes]:
    pieces = []
    offset = 0
    while offset < len(content):
        size, offset = content[offset], offset + 1
        if size >= 128:
            size, offset = size - 128 + 128 * content[offset], offset + 1
        pieces.append(content[offset : offset + size])
        offset += size
    if offset > len(content):
        raise ValueError("the last piece is truncated")
    return pieces


class GreedyTokenizer:
    def __init__(self, vocabulary: Tokens) -> None:
        # A character's piece has a higher id than its byte-fallback token, and so overrides it.
        self._ids = {
            piece: token for token, piece in enumerate(vocabulary.pieces) if not is_special(piece)
        }

    def encode(self, word: str, follows_space: bool, max_length: int | None = None) -> list[int]:
        """Tokenize `word` by longest match, in pieces of at most `max_length` characters."""
        word = unicodedata.normalize("NFC", word)
        size = max_length or max(len(word), 1)
        first, *others = [word[i : i + size] for i in range(0, len(word), size)] or [""]
        parts = [WORD_BOUNDARY + first if follows_space else first, *others]
        return [token for part in parts for token in self._encode_bytes(part.encode())]

    def _encode_bytes(self, remaining: bytes) -> list[int]:
        """Tokenize by longest match, skipping bytes that no piece covers."""
        tokens = []
        while remaining:
            sizes = range(min(len(remaining), _MAX_PIECE_BYTES), 0, -1)
            size = next((size for size in sizes if remaining[:size] in self._ids), 0)
            if size:
                tokens.append(self._ids[remaining[:size]])
            remaining = remaining[size or 1 :]
        return tokens
