"""Converting the tokens of a tokenizer.json to the byte pieces of Moonshine's token files."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import MoonshineError, get_first_line
from ..files import read_json
from .tokens import WORD_BOUNDARY, Tokens, is_special

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
MAX_TOKENIZER_BYTES = 64 << 20
# Byte-level BPE maps a printable byte to itself, and the others to U+0100 onward, in order.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)
}


def open_tokens(path: Path) -> Tokens:
    """Read a tokens.txt, tokenizer.bin or tokenizer.json."""
    return Tokens(path, read_tokenizer_json(path)[1] if path.suffix == ".json" else None)


def read_tokenizer_json(path: Path) -> tuple[Any, list[bytes]]:
    """Return the `tokenizers.Tokenizer`, and the pieces indexed by token id."""
    from tokenizers import Tokenizer

    config = read_json(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = Tokenizer.from_str(json.dumps(config))
    except Exception as error:  # tokenizers raises plain Exception
        raise MoonshineError(
            f"{path} is not a tokenizer ({get_first_line(error)}). Use the checkpoint's own file."
        ) from error
    is_byte_level = '"ByteLevel"' in json.dumps(config.get("decoder"))
    added = tokenizer.get_added_tokens_decoder()
    pieces = []
    for token_id in range(tokenizer.get_vocab_size()):
        piece = tokenizer.id_to_token(token_id)
        if piece is None:
            raise MoonshineError(f"{path} has no token {token_id}. Use the checkpoint's own file.")
        if token_id in added and added[token_id].special:
            # Clients identify a special token only by its angle brackets.
            pieces.append((piece if is_special(piece.encode()) else f"<{piece}>").encode())
        else:
            pieces.append(_convert_piece_to_bytes(piece, is_byte_level))
    return tokenizer, pieces


def _convert_piece_to_bytes(piece: str, is_byte_level: bool) -> bytes:
    if is_byte_level and all(character in _BYTES_BY_CHARACTER for character in piece):
        content = bytes(_BYTES_BY_CHARACTER[character] for character in piece)
    elif match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    else:
        content = piece.encode()
    # Clients start a new word only at WORD_BOUNDARY.
    return content.replace(b" ", WORD_BOUNDARY.encode()) if is_byte_level else content
