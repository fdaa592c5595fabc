"""The validation and tuning sets, and their augmentations."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ...catalog.validation_report import Check
from ...runtime.attention.layout import MIN_SAMPLES
from ...runtime.audio.manifest import MANIFEST_NAME, Clip, find_clips
from ...runtime.audio.samples import SAMPLE_RATE, SampleQueue
from ...runtime.errors import MoonshineError

log = logging.getLogger(__name__)

# Clips by the name of their condition.
Audio = dict[str, list[np.ndarray]]
USER_AUDIO = "given"
CLEAN = "clean"
LONG = "long"

_CLIPS_PER_AUGMENTATION = 3
_SNR_DB = 15
_REVERBERATION_SECONDS = 0.5
_TELEPHONE_HZ = (300, 3400)
_ATTENUATION_DB = 30
_CLICK_SAMPLES = 16
_CLICK_AMPLITUDE = 0.9
_LONG_SECONDS = 30
MAX_CHECK_CLIPS = 100
MAX_CHECK_SECONDS = 30
_CLIPS_PER_SPLIT = 6
_CLIPS_DIRECTORY = Path(__file__).parent


def add_noise(clip: np.ndarray, rng: np.random.Generator, snr_db: float = _SNR_DB) -> np.ndarray:
    return clip + rng.normal(0, clip.std() / 10 ** (snr_db / 20), len(clip))


def _add_reverberation(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convolve with an impulse response: direct-to-reverberant ratio 0 dB, decay 60 dB."""
    length = int(_REVERBERATION_SECONDS * SAMPLE_RATE)
    response = rng.normal(size=length) * np.logspace(0, -3, length)
    response /= np.linalg.norm(response)
    response[0] = 1
    fft_size = len(clip) + length
    spectrum = np.fft.rfft(clip, fft_size) * np.fft.rfft(response, fft_size)
    reverberant = np.fft.irfft(spectrum, fft_size)[: len(clip)]
    return reverberant * np.abs(clip).max() / np.abs(reverberant).max()


def _apply_telephone_band(clip: np.ndarray, _: np.random.Generator) -> np.ndarray:
    frequencies = np.fft.rfftfreq(len(clip), 1 / SAMPLE_RATE)
    low, high = _TELEPHONE_HZ
    return np.fft.irfft(
        np.fft.rfft(clip) * ((frequencies >= low) & (frequencies <= high)), len(clip)
    )


def _attenuate_and_add_click(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The transient sets the per-tensor activation scale, leaving few levels for the speech."""
    quiet = clip / 10 ** (_ATTENUATION_DB / 20)
    start = rng.integers(len(clip) - _CLICK_SAMPLES)
    quiet[start : start + _CLICK_SAMPLES] += _CLICK_AMPLITUDE * np.hanning(_CLICK_SAMPLES)
    return quiet


AUGMENTATIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "noise": add_noise,
    "reverberation": _add_reverberation,
    "telephone": _apply_telephone_band,
    "quiet with a click": _attenuate_and_add_click,
}


def augment_clips(clips: Sequence[np.ndarray], seed: int) -> Audio:
    rng = np.random.default_rng(seed)
    audio = {CLEAN: list(clips)}
    for offset, (name, augment) in enumerate(AUGMENTATIONS.items()):
        selected = [clips[(offset + i) % len(clips)] for i in range(_CLIPS_PER_AUGMENTATION)]
        audio[name] = [augment(clip, rng).astype(np.float32) for clip in selected]
    audio[LONG] = [np.resize(np.concatenate(clips), _LONG_SECONDS * SAMPLE_RATE)]
    return audio


def load_bundled_clips(language: str) -> list[Clip]:
    """Return the synthetic clips of `language`, most natural first. The fallback is English."""
    return find_clips([_CLIPS_DIRECTORY / (language if _has_clips(language) else "en")])


def load_validation_audio(language: str, paths: Sequence[Path] = ()) -> Audio:
    """Return the user's clips from `paths`, if any, and then a few clips in every condition.

    The augmented clips are the bundled ones, unless only the user has speech in `language`.
    """
    user_clips = _load_user_clips(paths)
    if user_clips and not _has_clips(language):
        clean = user_clips[:_CLIPS_PER_SPLIT]
    else:
        clean, _ = _split_bundled_clips(language)
    return ({USER_AUDIO: user_clips} if user_clips else {}) | augment_clips(clean, seed=0)


def load_tuning_audio(language: str) -> Audio:
    """Return the mixed-precision tuning set. It shares no clip or seed with the validation set."""
    return augment_clips(_split_bundled_clips(language)[1], seed=1)


def describe_audio(audio: Audio, language: str) -> str:
    seconds = sum(len(clip) for clips in audio.values() for clip in clips) / SAMPLE_RATE
    condition_count = len(audio.keys() - {USER_AUDIO})
    return f"{describe_speech(audio, language)} in {condition_count} conditions, {seconds:.0f} s"


def describe_speech(audio: Audio, language: str) -> str:
    if USER_AUDIO not in audio:
        return "synthetic speech" if _has_clips(language) else "synthetic English speech"
    user_label = f"{len(audio[USER_AUDIO])} user clips"
    return f"{user_label} and synthetic speech" if _has_clips(language) else user_label


def check_language(audio: Audio, language: str) -> list[Check]:
    """Report which audio was used instead, if `language` has no bundled clips."""
    if _has_clips(language):
        return []
    name = f"speech in {language}"
    if USER_AUDIO in audio:
        note = f"no clips in {language} are shipped, so the checks ran on the --audio clips"
        return [Check(name, [], "passed", note=note)]
    note = f"no clips in {language} are shipped, so the checks ran on English; pass --audio"
    return [Check(name, [], "not run", note=note)]


def _has_clips(language: str) -> bool:
    return (_CLIPS_DIRECTORY / language / MANIFEST_NAME).is_file()


def _split_bundled_clips(language: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the validation clips and the tuning clips."""
    clips = load_bundled_clips(language)
    count = min(len(clips) // 2, _CLIPS_PER_SPLIT)
    samples = [clip.samples for clip in clips[: 2 * count]]
    return samples[:count], samples[count:]


def _load_user_clips(paths: Sequence[Path]) -> list[np.ndarray]:
    clips = find_clips(paths)
    if len(clips) > MAX_CHECK_CLIPS:
        log.info("Validating on the first %d of %d clips", MAX_CHECK_CLIPS, len(clips))
    audio = []
    for clip in clips[:MAX_CHECK_CLIPS]:
        samples, _ = SampleQueue(clip.read_blocks()).peek(MAX_CHECK_SECONDS * SAMPLE_RATE)
        if len(samples) < MIN_SAMPLES:
            raise MoonshineError(
                f"{clip.path} is too short: validation needs {MIN_SAMPLES} samples, "
                f"got {len(samples)}. Pass clips of speech."
            )
        audio.append(samples.copy())
    return audio
