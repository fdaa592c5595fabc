"""Reading any audio or video file as 16 kHz mono samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from av.error import FFmpegError

from ..errors import MoonshineError, notify
from ..files import AnyPath
from .decoder import MAX_AUDIO_HOURS, AudioDecoder
from .media import build_read_error, get_stated_duration, open_media, select_track
from .samples import SAMPLE_RATE, concatenate_blocks, validate_samples


def load_audio(path: AnyPath, track: int | None = None, language: str = "") -> np.ndarray:
    """Return a file's audio as float32 samples. The parameters are those of `audio_blocks`."""
    return concatenate_blocks(audio_blocks(path, track, language))


def read_duration(path: AnyPath) -> float | None:
    """Return the duration in the container's metadata, in seconds, or None."""
    with open_media(Path(path)) as media:
        return get_stated_duration(media)


def audio_blocks(
    path: AnyPath, track: int | None = None, language: str = "", quiet: bool = False
) -> Iterator[np.ndarray]:
    """Yield a file's audio in blocks of a few seconds, so that memory use is bounded.

    `track` is a 1-based audio track number. Without it, the track tagged with `language` is used,
    or else the default track. Unless `quiet`, the selected track and skipped packets are logged.
    """
    path = Path(path)
    sample_count = 0
    with open_media(path) as media:
        _check_max_duration(path, get_stated_duration(media) or 0)
        report = (lambda _: None) if quiet else notify
        stream = select_track(media, path, track, language, report)
        try:
            for block in AudioDecoder(media, stream, path, report):
                sample_count += len(block)
                _check_max_duration(path, sample_count / SAMPLE_RATE)
                yield validate_samples(block, str(path))
        except (FFmpegError, ValueError) as error:
            raise build_read_error(path, error) from error


def _check_max_duration(path: Path, seconds: float) -> None:
    if seconds > MAX_AUDIO_HOURS * 3600:
        raise MoonshineError(
            f"{path} is longer than the limit of {MAX_AUDIO_HOURS} hours. Split it into parts."
        )
