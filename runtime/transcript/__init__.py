"""Transcription of audio of any length, with word timestamps."""

from collections.abc import Iterable

import numpy as np

from ..audio.samples import convert_blocks
from ..decoding import Recognizer
from ..text.words import Transcript
from .options import Method, TranscriptionOptions
from .parallel import Recordings
from .results import ResultCallback, build_transcript


def transcribe_long(
    model: Recognizer,
    audio: np.ndarray | Iterable[np.ndarray],
    lang: str | None = None,
    method: Method = "calibrated",
    trim: bool = False,
    tokens_per_sec: float | None = None,
    max_chunk_sec: float | None = None,
    normalize: bool = False,
    on_passage: ResultCallback | None = None,
    sample_rate: int | None = None,
) -> Transcript:
    """Transcribe `audio`, an array or an iterable of blocks. See TranscriptionOptions for options.

    `audio` is 16 kHz mono float samples. With `sample_rate`, it may also be integer or stereo.
    """
    options = TranscriptionOptions(lang, method, trim, tokens_per_sec, max_chunk_sec, normalize)
    blocks = convert_blocks(audio, sample_rate)
    return build_transcript(Recordings(model, [blocks], options).iter_results(0), on_passage)
