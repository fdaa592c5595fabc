"""Voice activity detection (VAD), and suppression of the transients that would bias it."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .samples import SAMPLE_RATE

HOP = SAMPLE_RATE // 100
_POWER_EPSILON = 1e-14
# An orthonormal basis of the quadratic polynomials over one 10 ms frame.
_TREND_BASIS = np.linalg.qr(np.vander(np.linspace(-1, 1, HOP), 3))[0].T.astype("f", order="C")
_FFT_SIZE = 512
_BAND_EDGES_HZ = (90, 500, 1000, 2000, 4000)
_PITCH_HZ = (70, 400)
# Stationary noise stays within this margin of its floor, in every band.
_NOISE_MARGIN_DB = 7.0
_NOISE_FLOOR_FRAMES = 121
# Unvoiced sound this far below the local maximum is breath or room noise.
_LOCAL_MAX_FRAMES = 401
_UNVOICED_RANGE_DB = 28.0
_VOICED_CORRELATION = 0.22
_VOICED_FRAMES = 3
# Even a short word fills half of this median window of 10 ms frames. A transient does not.
_SUSTAIN_FRAMES = 27
_CEILING_FRAMES = 401
# A transient peaks this far above any sustained sound nearby. A plosive does not.
_TRANSIENT_EXCESS_DB = 19.0
# A transient has a fast attack.
_ATTACK_FRAMES = 3
_ATTACK_DB = 12.0
# It also has a fast decay, whereas a short vowel is sustained.
_DECAY_FRAMES = 5
_DECAY_DB = 9.0


@dataclass(frozen=True)
class VadResult:
    """The level in dB and the speech mask, with one entry per 10 ms frame."""

    level: np.ndarray
    speech: np.ndarray

    def slice(self, start: int, end: int) -> "VadResult":
        return VadResult(self.level[start:end], self.speech[start:end])


def to_decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power + _POWER_EPSILON)


def _split_into_frames(samples: np.ndarray) -> np.ndarray:
    return samples[: len(samples) // HOP * HOP].reshape(-1, HOP)


def compute_frame_levels(samples: np.ndarray) -> np.ndarray:
    """Return the power of each complete 10 ms frame, in dB."""
    frames = _split_into_frames(samples)
    return to_decibels(np.einsum("ij,ij->i", frames, frames) / HOP)


def compute_voice_levels(samples: np.ndarray) -> np.ndarray:
    """Return frame levels in dB after quadratic detrending, which removes rumble and mains hum."""
    frames = _split_into_frames(samples)
    coefficients = np.einsum("ij,kj->ik", frames, _TREND_BASIS)
    trend = np.einsum("ik,kj->ij", coefficients, _TREND_BASIS)
    return compute_frame_levels((frames - trend).ravel())


def compute_moving_average(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.pad(values, width // 2, mode="edge")
    return np.convolve(padded, np.full(width, 1 / width), mode="valid")


def find_intervals(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return (start, end) for each interval in which `mask` is True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def detect_voice_activity(samples: np.ndarray) -> VadResult:
    """Mark as speech the frames that exceed the noise floor and are either loud or voiced."""
    frame_count = len(samples) // HOP
    if frame_count < 2:
        return VadResult(compute_frame_levels(samples), np.zeros(frame_count, bool))
    # Every second frame is enough for the spectrum, at half the cost.
    padded = np.pad(samples, (_FFT_SIZE - HOP) // 2, mode="symmetric")
    frames = sliding_window_view(padded, _FFT_SIZE)[:: 2 * HOP]
    window = np.hanning(_FFT_SIZE).astype(np.float32)
    spectrum = np.fft.rfft(frames * window)[:, : _FFT_SIZE // 4 + 1]
    power = spectrum.real**2 + spectrum.imag**2
    edges = [hz * _FFT_SIZE // SAMPLE_RATE for hz in _BAND_EDGES_HZ]
    power[:, : edges[0]] = 0
    bands = np.add.reduceat(power, edges[:-1], axis=1).repeat(2, axis=0)[:frame_count].T
    level = to_decibels(compute_moving_average(bands.sum(axis=0), 3) / _FFT_SIZE**2)

    is_above_floor = np.zeros(frame_count, bool)
    for band in bands:
        band = to_decibels(compute_moving_average(band, 11))
        is_above_floor |= band > _apply_opening(band, _NOISE_FLOOR_FRAMES) + _NOISE_MARGIN_DB
    is_loud = (
        level > apply_extremum_filter(level, _LOCAL_MAX_FRAMES, np.maximum) - _UNVOICED_RANGE_DB
    )
    is_voiced = _detect_voicing(power).repeat(2)[:frame_count]
    return VadResult(level, is_above_floor & (is_loud | is_voiced))


def _detect_voicing(power: np.ndarray) -> np.ndarray:
    """Return a mask of the frames in intervals that are periodic at a pitch in _PITCH_HZ."""
    # The square root whitens the spectrum, so that rumble is not detected as pitch.
    correlation = np.fft.irfft(np.sqrt(power))
    min_lag, max_lag = (SAMPLE_RATE // 2 // hz for hz in reversed(_PITCH_HZ))
    peak = correlation[:, min_lag:max_lag].max(axis=1)
    is_periodic = peak > _VOICED_CORRELATION * correlation[:, 0]
    return _apply_opening(is_periodic, _VOICED_FRAMES)


def _apply_opening(values: np.ndarray, width: int) -> np.ndarray:
    """Remove peaks narrower than `width` by morphological opening."""
    eroded = apply_extremum_filter(values, width, np.minimum)
    return apply_extremum_filter(eroded, width, np.maximum)


def apply_extremum_filter(values: np.ndarray, width: int, extremum: np.ufunc) -> np.ndarray:
    """Apply a centered min or max filter of odd `width`, in O(log width) passes."""
    values, covered = np.pad(values, width // 2, mode="edge"), 1
    while covered < width:
        step = min(covered, width - covered)
        values, covered = extremum(values[:-step], values[step:]), covered + step
    return values


def suppress_transients(samples: np.ndarray) -> np.ndarray:
    """Return `samples` with each transient attenuated to the level of the surrounding speech."""
    level = compute_frame_levels(samples)
    if len(level) < 2 * _SUSTAIN_FRAMES:
        return samples
    padded = np.pad(level, _SUSTAIN_FRAMES // 2, "reflect")
    sustained = np.median(sliding_window_view(padded, _SUSTAIN_FRAMES), axis=1)
    excess = level - apply_extremum_filter(sustained, _CEILING_FRAMES, np.maximum)
    result = samples
    for start, end in find_intervals(excess > 0):
        burst = excess[start:end]
        peak = start + int(burst.argmax())
        has_attack = level[peak] - level[max(peak - _ATTACK_FRAMES, 0)] > _ATTACK_DB
        has_decay = level[peak] - level[min(peak + _DECAY_FRAMES, len(level) - 1)] > _DECAY_DB
        if (
            excess[peak] > _TRANSIENT_EXCESS_DB
            and (has_attack or peak < _ATTACK_FRAMES)
            and has_decay
        ):
            result = samples.copy() if result is samples else result
            result[start * HOP : end * HOP] *= np.repeat(10 ** (-burst / 20), HOP)
    return result
