"""Decoding an audio track so that every sample is at its presentation time."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.error import FFmpegError

from ..errors import format_timestamp
from .media import build_read_error
from .samples import SAMPLE_RATE, Downmixer

MAX_AUDIO_HOURS = 24
_BLOCK_SAMPLES = 4 * SAMPLE_RATE
# Timestamp jitter stays below this. Beyond it the resampler inserts or drops samples.
_JITTER_SECONDS = 0.05
# The resampler buffers a whole gap, so one of more seconds than this is filled block by block.
_MAX_RESAMPLED_GAP = 5.0
# A larger backward jump is a timestamp reset in concatenated recordings, not an overlap.
_MAX_OVERLAP_SECONDS = 0.5


class _FrameResampler:
    """Resamples contiguous frames of one format with FFmpeg. Their PTS are relative to `start`."""

    def __init__(self, frame: Any, start: float) -> None:
        self.start = start
        self.end = start
        self.frame_format = _get_frame_format(frame)
        self._graph = av.filter.Graph()
        source = self._graph.add_abuffer(
            sample_rate=frame.sample_rate,
            format=frame.format.name,
            layout=frame.layout.name,
            time_base=Fraction(1, frame.sample_rate),
        )
        self._graph.link_nodes(
            source,
            self._graph.add("aresample", f"{SAMPLE_RATE}:async=1:min_hard_comp={_JITTER_SECONDS}"),
            self._graph.add("aformat", "sample_fmts=flt"),
            self._graph.add("abuffersink"),
        ).configure()
        self._graph.set_audio_frame_size(_BLOCK_SAMPLES)

    def is_continued_by(self, frame: Any, time: float) -> bool:
        is_contiguous = -_MAX_OVERLAP_SECONDS < time - self.end < _MAX_RESAMPLED_GAP
        return is_contiguous and _get_frame_format(frame) == self.frame_format

    def push(self, frame: Any, time: float) -> Iterator[np.ndarray]:
        frame.time_base = Fraction(1, frame.sample_rate)
        frame.pts = round((time - self.start) * frame.sample_rate)
        self.end = time + frame.samples / frame.sample_rate
        return self._resample(frame)

    def flush(self) -> Iterator[np.ndarray]:
        return self._resample(None)

    def _resample(self, frame: Any) -> Iterator[np.ndarray]:
        self._graph.push(frame)
        while True:
            try:
                result: Any = self._graph.pull()
            except (BlockingIOError, EOFError):
                return
            yield result.to_ndarray().reshape(result.samples, -1)


def _get_frame_format(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


class AudioDecoder:
    """Yields a track as 16 kHz mono blocks. Undecodable packets become silence."""

    def __init__(self, media: Any, stream: Any, path: Path, report: Callable[[str], None]) -> None:
        self._media = media
        self._stream = stream
        self._path = path
        self._report = report
        self._downmixer = Downmixer()
        self._sample_count = 0
        self._skip_times: list[float] = []
        # Times are relative to the container's start, even if the audio track starts later.
        self._origin = (media.start_time or 0) / av.time_base

    def __iter__(self) -> Iterator[np.ndarray]:
        resampler = None
        error = None
        is_after_error = False
        for frame in self._decode_frames():
            if isinstance(frame, Exception):
                error = error or frame
                is_after_error = True
                self._skip_times.append(resampler.end if resampler else 0)
                continue
            expected = resampler.end if resampler else 0
            time = expected if frame.time is None else frame.time - self._origin
            # Some parsers silently drop a corrupt packet, leaving only a timestamp gap.
            if resampler and not is_after_error and time - expected > _JITTER_SECONDS:
                self._skip_times.append(expected)
            if resampler is None or is_after_error or not resampler.is_continued_by(frame, time):
                yield from self._downmix(resampler.flush() if resampler else iter(()))
                yield from self._pad_to(time)
                time = self._sample_count / SAMPLE_RATE
                resampler = _FrameResampler(frame, time)
                is_after_error = False
            yield from self._downmix(resampler.push(frame, time))
        if resampler:
            yield from self._downmix(resampler.flush())
            self._report_skips()
        elif error:
            raise build_read_error(self._path, error) from error

    def _decode_frames(self) -> Iterator[Any]:
        """Yield the decoded frames, and the exception for each packet that fails."""
        try:
            for packet in self._media.demux(self._stream):
                try:
                    yield from packet.decode()
                except (FFmpegError, ValueError) as error:
                    yield error
        except FFmpegError as error:
            yield error

    def _pad_to(self, time: float) -> Iterator[np.ndarray]:
        """Yield silence up to `time`. If it is in the past or out of range, shift the origin."""
        position = self._sample_count / SAMPLE_RATE
        if not position <= time <= MAX_AUDIO_HOURS * 3600:
            if time > position:
                timestamp = format_timestamp(position)
                self._report(f"warning: ignored a jump past 24 h in {self._path} at {timestamp}")
            self._origin += time - position
            return
        end = round(time * SAMPLE_RATE)
        while self._sample_count < end:
            block = np.zeros(min(end - self._sample_count, _BLOCK_SAMPLES), np.float32)
            self._sample_count += len(block)
            yield block

    def _downmix(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for channels in blocks:
            self._sample_count += len(channels)
            yield self._downmixer.mix(channels)

    def _report_skips(self) -> None:
        if self._skip_times:
            self._report(
                f"warning: skipped missing or undecodable audio in {self._path} (gaps: "
                f"{len(self._skip_times)}, the first at {format_timestamp(self._skip_times[0])})"
            )
