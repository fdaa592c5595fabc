"""Converting audio arrays to the 16 kHz mono float32 samples that the models take."""

import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..errors import MoonshineError, UsageError

SAMPLE_RATE = 16000
_SAMPLE_RATES = range(4000, 768001)
_MAX_CHANNELS = 16
# Channels whose absolute correlation exceeds this carry the same signal.
_MIN_CHANNEL_CORRELATION = 0.3


class Downmixer:
    """Averages channels, negating any with inverted polarity, which would cancel the others."""

    def __init__(self) -> None:
        self._signs = np.ones(0, np.float32)

    def mix(self, channels: np.ndarray) -> np.ndarray:
        """Downmix [samples, channels]. An uncorrelated channel keeps its previous sign."""
        channel_count = channels.shape[1]
        if channel_count == 1:
            return channels[:, 0]
        if len(self._signs) != channel_count:
            self._signs = np.ones(channel_count, np.float32)
        gram = channels.T @ channels
        power = gram.diagonal()
        loudest = int(power.argmax())
        is_correlated = gram[loudest] ** 2 > _MIN_CHANNEL_CORRELATION**2 * power * power[loudest]
        signs = self._signs[loudest] * np.sign(gram[loudest])
        self._signs = np.where(is_correlated, signs, self._signs)
        return channels @ (self._signs / channel_count)


class SampleConverter:
    """Converts one recording's blocks. If `sample_rate` is None, they must be 16 kHz mono."""

    def __init__(self, sample_rate: float | None) -> None:
        if sample_rate is not None and sample_rate not in _SAMPLE_RATES:
            raise UsageError(
                f"sample_rate must be an integer from {_SAMPLE_RATES[0]} to {_SAMPLE_RATES[-1]} "
                f"Hz, got {sample_rate!r}."
            )
        self._rate = None if sample_rate is None else int(sample_rate)
        self._downmixer = Downmixer()
        self._resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)

    def convert(self, block: Any) -> np.ndarray:
        if self._rate is None:
            return validate_samples(block)
        samples = validate_samples(self._downmixer.mix(_to_float_channels(np.asarray(block))))
        if self._rate == SAMPLE_RATE or not len(samples):
            return samples
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = self._rate
        return self._resample(frame)

    def finish(self) -> np.ndarray:
        """Flush the resampler and return its buffered samples."""
        return self._resample(None)

    def _resample(self, frame: Any) -> np.ndarray:
        return concatenate_blocks(out.to_ndarray()[0] for out in self._resampler.resample(frame))


def convert_blocks(
    audio: np.ndarray | Iterable[np.ndarray], sample_rate: int | None
) -> Iterator[np.ndarray]:
    converter = SampleConverter(sample_rate)
    yield from map(converter.convert, [audio] if isinstance(audio, np.ndarray) else audio)
    yield converter.finish()


def concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def validate_samples(samples: Any, source: str = "The audio") -> np.ndarray:
    """Return `samples` as float32, or raise unless they are 1-D, floating-point and finite."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise MoonshineError(
            f"{source} is {samples.dtype} of shape {list(samples.shape)}. Pass its sample_rate, "
            "or one channel of 16 kHz floats between -1 and 1, as load_audio returns."
        )
    if not np.isfinite(samples).all():
        raise MoonshineError(f"{source} has NaN or infinite samples. Export the audio again.")
    return samples.astype(np.float32, copy=False)


def _to_float_channels(samples: np.ndarray) -> np.ndarray:
    """Return [samples, channels] in [-1, 1]. Also accepts torchaudio's channels-first layout."""
    channels = samples[:, None] if samples.ndim == 1 else samples
    if channels.ndim == 2 and channels.shape[1] > _MAX_CHANNELS:
        channels = channels.T
    has_full_scale = samples.dtype.kind == "f" or samples.dtype in (np.uint8, np.int16, np.int32)
    if channels.ndim != 2 or not 0 < channels.shape[1] <= _MAX_CHANNELS or not has_full_scale:
        raise MoonshineError(
            f"The audio is {samples.dtype} of shape {list(samples.shape)}. Pass up to "
            f"{_MAX_CHANNELS} channels of floats, uint8, int16 or int32."
        )
    if samples.dtype.kind == "f":
        return channels.astype(np.float32, copy=False)
    half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    bias = 1 if samples.dtype.kind == "u" else 0
    return channels.astype(np.float32) / half_range - bias


class SampleQueue:
    """A buffer with arbitrary lookahead over a stream of sample blocks."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks = iter(blocks)
        self._buffer = np.zeros(0, np.float32)
        self.offset = 0

    def peek(self, count: int) -> tuple[np.ndarray, bool]:
        """Return up to `count` samples from `offset`, and whether they end the stream."""
        parts = [self._buffer]
        size = len(self._buffer)
        while size <= count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        if len(parts) > 1:
            self._buffer = np.concatenate(parts) if len(parts[0]) or len(parts) > 2 else parts[1]
        return self._buffer[:count], size <= count

    def skip(self, count: int) -> None:
        self._buffer = self._buffer[count:]
        self.offset += count


def to_int16(samples: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(samples, -1, 1) * 32767).astype("<i2")


def write_wav(path: Path, samples: np.ndarray) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(to_int16(samples).tobytes())


def write_numbered_wavs(directory: Path, signals: Iterable[np.ndarray]) -> list[Path]:
    directory.mkdir(exist_ok=True)
    paths = []
    for index, samples in enumerate(signals):
        paths.append(directory / f"{index}.wav")
        write_wav(paths[-1], samples)
    return paths
