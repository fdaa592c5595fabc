"""Transcription options. An unsupported value raises an error, and is never ignored."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..decoding import Recognizer
from ..errors import UsageError
from ..text.tokens import MAX_TOKEN_RATE, get_default_token_rate

Method = Literal["calibrated", "whisper", "moonshine"]
METHODS: tuple[Method, ...] = get_args(Method)

# Moonshine was trained on segments of up to this length, and drops words in longer ones.
DEFAULT_CHUNK_SECONDS = 30
MAX_CHUNK_SECONDS = 120


@dataclass(frozen=True)
class TranscriptionOptions:
    """None selects the model's default.

    "calibrated" always trims and normalizes. `trim` and `normalize` apply to the other methods.
    """

    lang: str | None = None
    method: Method = "calibrated"
    trim: bool = False
    tokens_per_sec: float | None = None
    max_chunk_sec: float | None = None
    normalize: bool = False
    # The 1-based index of the audio track in a file that has several.
    track: int | None = None

    def get_language(self, model: Recognizer) -> str:
        return self.lang or model.language

    def get_token_rate(self, model: Recognizer) -> float:
        language = self.get_language(model)
        rate = model.token_rate if language == model.language else get_default_token_rate(language)
        return self.tokens_per_sec or rate

    def get_max_seconds(self, model: Recognizer) -> float:
        return self.max_chunk_sec or min(DEFAULT_CHUNK_SECONDS, model.max_seconds)

    def validate_for(self, model: Recognizer) -> None:
        if self.method not in METHODS:
            raise UsageError(f"Unknown method {self.method!r}. Choose from {', '.join(METHODS)}.")
        if self.method != "calibrated" and not model.has_attention:
            raise UsageError(
                f"Method {self.method!r} needs attention outputs, which this export lacks. "
                "Use the default."
            )
        limit = min(MAX_CHUNK_SECONDS, model.max_seconds)
        if self.max_chunk_sec is not None and not 1 <= self.max_chunk_sec <= limit:
            raise UsageError(
                f"--max-chunk-sec must be between 1 and {limit:g} for this export, "
                f"got {self.max_chunk_sec:g}."
            )
        if self.tokens_per_sec is not None and not 0 < self.tokens_per_sec <= MAX_TOKEN_RATE:
            raise UsageError(f"--tokens-per-sec must be above 0 and at most {MAX_TOKEN_RATE}.")
