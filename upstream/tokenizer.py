"""Convert a checkpoint's tokenizer.json to the token files of Moonshine and sherpa-onnx."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.errors import MoonshineError
from ..runtime.files import read_json
from ..runtime.text.tokenizer_json import MAX_TOKENIZER_BYTES, read_tokenizer_json
from ..runtime.text.tokens import Tokens, decode_pieces, is_special
from .download import Snapshot, fetch_snapshot
from .provenance import Provenance
from .variants import Variant

_LINE_SEPARATOR_ID = 31353
_LINE_SEPARATOR = "\u2028".encode()
_SAMPLE_TEXT = "You don't say, señor. Größe? Привіт, 今日は, 안녕, مرحبا!"


@dataclass(frozen=True)
class SourceTokenizer:
    """`pieces` has each id's bytes. `backend` is a `tokenizers.Tokenizer`, or None for a .bin."""

    pieces: list[bytes]
    backend: Any = None

    def text(self, tokens: Iterable[int]) -> str:
        pieces = (self.pieces[token] for token in tokens)
        return decode_pieces(piece for piece in pieces if not is_special(piece))

    def to_json(self) -> dict[str, Any]:
        """Return the contents of a tokenizer.json, limited to the ids of `pieces`."""
        if self.backend is None:
            raise MoonshineError(
                "The checkpoint has only a tokenizer.bin, and this needs a tokenizer.json. "
                "Put the model's tokenizer.json in its directory."
            )
        document = json.loads(self.backend.to_str())
        added_tokens = [
            token for token in document["added_tokens"] if token["id"] < len(self.pieces)
        ]
        return document | {"added_tokens": added_tokens}

    def find_decoding_mismatch(self, pieces: list[bytes]) -> str:
        """Describe the first ids that `pieces` and `backend` decode differently, or return ""."""
        if self.backend is None:
            return ""
        # Clients drop any piece in brackets, special or not.
        ids = [index for index, piece in enumerate(pieces) if not is_special(piece)]
        # Between two alphabetic pieces, an id keeps its spaces and merges with no other bytes.
        anchor = next((i for i in ids if len(pieces[i]) > 1 and pieces[i].isalpha()), ids[-1])
        sequences = [[anchor, index, anchor] for index in ids]
        valid_ids = set(ids)
        sequences.append([i for i in self.backend.encode(_SAMPLE_TEXT).ids if i in valid_ids])
        for sequence, expected in zip(sequences, self.backend.decode_batch(sequences), strict=True):
            actual = decode_pieces(pieces[index] for index in sequence)
            if _normalize_text(actual) != _normalize_text(expected):
                return f"ids {sequence[:3]} decode to {actual[:30]!r}, expected {expected[:30]!r}"
        return ""

    def find_file_mismatch(self, path: Path) -> str:
        """Describe how the token file at `path` differs from this tokenizer, or return ""."""
        if path.suffix == ".json":
            is_same = read_json(path, MAX_TOKENIZER_BYTES) == self.to_json()
            return "" if is_same else f"{path.name} differs from the checkpoint's tokenizer"
        actual = Tokens(path).pieces
        if actual == self.pieces:
            return ""
        cause = self.find_decoding_mismatch(actual) if len(actual) == len(self.pieces) else ""
        return f"{path.name} differs from the checkpoint's tokenizer" + (cause and f": {cause}")


def find_tokenizer(snapshot: Snapshot | None, variant: Variant) -> tuple[Path, Provenance]:
    """Return the path and provenance of the tokenizer of `snapshot`, or else of `variant`."""
    for name in ("tokenizer.json", "tokenizer.bin"):
        if snapshot and (path := snapshot.directory / name).is_file():
            return path, snapshot.build_provenance([path])
    hint = "Put the model's tokenizer.json in the checkpoint's directory."
    if variant.tokenizer is None:
        raise MoonshineError(f"The checkpoint has no tokenizer. {hint}")
    snapshot = fetch_snapshot(variant.tokenizer, ["tokenizer.json"], hint)
    path = snapshot.directory / "tokenizer.json"
    return path, snapshot.build_provenance([path])


def read_tokenizer(path: Path, vocab_size: int | None = None) -> SourceTokenizer:
    """Read a tokenizer.json or tokenizer.bin, truncated to `vocab_size` ids if that is set."""
    if path.suffix == ".bin":
        return SourceTokenizer(Tokens(path).pieces[:vocab_size])
    backend, pieces = read_tokenizer_json(path)
    pieces = pieces[:vocab_size]
    # This piece is empty in Moonshine's full tokenizer.bin, but present in its truncated one.
    if vocab_size is None and pieces[_LINE_SEPARATOR_ID:][:1] == [_LINE_SEPARATOR]:
        pieces[_LINE_SEPARATOR_ID] = b""
    tokenizer = SourceTokenizer(pieces, backend)
    if mismatch := tokenizer.find_decoding_mismatch(pieces):
        raise MoonshineError(
            f"{path} cannot be written as Moonshine's token files: {mismatch}. "
            "Use a SentencePiece or byte-level tokenizer."
        )
    return tokenizer


def build_tokenizer_bin(pieces: list[bytes]) -> bytes:
    """Serialize `pieces`, each with a length prefix: one byte below 128, otherwise two."""
    return b"".join(
        bytes([len(piece)] if len(piece) < 128 else [128 + len(piece) % 128, len(piece) // 128])
        + piece
        for piece in pieces
    )


def build_tokens_txt(pieces: list[bytes]) -> bytes:
    return b"".join(b"%s %d\n" % (base64.b64encode(p), index) for index, p in enumerate(pieces))


def _normalize_text(text: str) -> str:
    """Drop U+2028, and U+FFFD, which only `tokenizers` emits for incomplete UTF-8 sequences."""
    return text.replace("\ufffd", "").replace(_LINE_SEPARATOR.decode(), "").strip()
