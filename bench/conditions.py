"""Error rates of the default and published methods on augmented audio, and confidence AUROC."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.decoding import Recognizer
from ..runtime.text.words import Transcript
from ..runtime.transcript import transcribe_long
from ..validate.clips import add_noise
from ..validate.scoring import compute_error_rate, match_words, normalize_text
from .accuracy import get_rate_name
from .timing import Table

log = logging.getLogger(__name__)
_METHODS = ("calibrated", "whisper")
# Samples and their reference transcript.
Recording = tuple[np.ndarray, str]
_BURST_SAMPLES = SAMPLE_RATE // 10
_SINGLE_WORD_COUNT = 40
_CLIPS_PER_SOUND = 10


def measure_conditions(model: Recognizer, clips: Sequence[Clip]) -> list[Table]:
    speech_rows = []
    noise_rows = []
    confidence_tables = None
    for name, recordings in generate_conditions(clips):
        log.info("Transcribing: %s", name)
        references = [text for _, text in recordings]
        results = [
            [transcribe_long(model, samples, method=method) for samples, _ in recordings]
            for method in _METHODS
        ]
        hypotheses = [[result["text"] for result in transcripts] for transcripts in results]
        # The first condition is the unmodified clips.
        if confidence_tables is None:
            confidence_tables = _score_confidence(references, results[0])
        if any(references):
            rates = (compute_error_rate(references, texts, model.language) for texts in hypotheses)
            speech_rows.append((name, *(round(100 * rate, 1) for rate in rates)))
        else:
            noise_rows.append(
                (name, len(references), *(sum(map(bool, texts)) for texts in hypotheses))
            )
    title = f"Hard recordings, {get_rate_name(model.language)}"
    return [
        Table(title, ("Condition", *_METHODS), speech_rows),
        Table("Clips without speech that gave words", ("Sound", "Clips", *_METHODS), noise_rows),
        *(confidence_tables or ()),
    ]


def _score_confidence(references: Sequence[str], transcripts: Sequence[Transcript]) -> list[Table]:
    correct: list[float] = []
    incorrect: list[float] = []
    for text, transcript in zip(references, transcripts, strict=True):
        chunks = transcript["chunks"]
        pairs = match_words(normalize_text(text).split(), [c["text"] for c in chunks])
        matched = {index for _, index in pairs}
        for index, chunk in enumerate(chunks):
            if "confidence" in chunk:
                (correct if index in matched else incorrect).append(chunk["confidence"])
    if not correct or not incorrect:
        return []
    row = (len(correct), len(incorrect), round(compute_auroc(correct, incorrect), 3))
    return [Table("Confidence", ("Right words", "Wrong words", "Area under the curve"), [row])]


def compute_auroc(correct: Sequence[float], incorrect: Sequence[float]) -> float:
    """Return the probability that a `correct` score exceeds an `incorrect` one. Ties count 0.5."""
    ordered = np.sort(incorrect)
    ranks = ordered.searchsorted(correct, "left") + ordered.searchsorted(correct, "right")
    return float(ranks.mean() / 2 / len(incorrect))


def generate_conditions(clips: Sequence[Clip]) -> Iterator[tuple[str, list[Recording]]]:
    """Yield each condition's name and recordings, which are deterministic for given `clips`."""
    recordings = [(clip.samples, clip.text) for clip in clips if clip.text]
    yield "as they are", recordings
    yield "joined", [_concatenate(recordings, np.random.default_rng(seed)) for seed in range(2)]
    augmentations: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {}
    for decibels in (10, 5, 0):
        augmentations[f"noise at {decibels} dB"] = partial(add_noise, snr_db=decibels)
    for level in (-30, -40, -50):
        augment = partial(add_transients, level_db=level)
        augmentations[f"one knock, speech at {level} dBFS"] = augment
        augmentations[f"a knock every 3 s, speech at {level} dBFS"] = partial(augment, period=3)
    for name, augment in augmentations.items():
        rng = np.random.default_rng(0)
        yield name, [(augment(audio, rng).astype(np.float32), text) for audio, text in recordings]
    if words := _cut_single_words(clips):
        yield "single words in silence", words
    sounds = {"claps": synthesize_claps, "typing": synthesize_typing, "music": synthesize_music}
    for name, synthesize in sounds.items():
        yield (
            name,
            [(synthesize(np.random.default_rng(seed)), "") for seed in range(_CLIPS_PER_SOUND)],
        )


def add_transients(
    samples: np.ndarray, rng: np.random.Generator, level_db: float, period: float | None = None
) -> np.ndarray:
    """Scale `samples` to `level_db` dBFS RMS. Add one transient, or one per `period` seconds."""
    result = samples * (10 ** (level_db / 20) / samples.std())
    end = len(samples) - _BURST_SAMPLES
    starts = range(SAMPLE_RATE, end, int(period * SAMPLE_RATE)) if period else [end // 2]
    for start in starts:
        result[start : start + _BURST_SAMPLES] += 0.9 * _make_burst(rng, _BURST_SAMPLES, taps=6)
    return result.clip(-1, 1).astype(np.float32)


def synthesize_claps(rng: np.random.Generator) -> np.ndarray:
    return _scatter_bursts(rng, gap_seconds=(0.3, 1.2), length=_BURST_SAMPLES, peak=0.7)


def synthesize_typing(rng: np.random.Generator) -> np.ndarray:
    return _scatter_bursts(rng, gap_seconds=(0.07, 0.35), length=SAMPLE_RATE // 40, peak=0.2)


def synthesize_music(rng: np.random.Generator, seconds: int = 30) -> np.ndarray:
    """Return a decaying triad on every beat, with a noise burst as percussion."""
    beat = int(rng.uniform(0.3, 0.8) * SAMPLE_RATE)
    time = np.arange(beat) / SAMPLE_RATE
    beats = []
    while len(beats) * beat < seconds * SAMPLE_RATE:
        root = 110 * 2 ** (rng.choice([0, 3, 5, 7, 10]) / 12)
        partials = [(root * ratio * n, 1 / n) for ratio in (1, 1.5, 2.5) for n in range(1, 6)]
        chord = sum(gain * np.sin(2 * np.pi * hertz * time) for hertz, gain in partials)
        beats.append(chord * np.exp(-4 * time))
        beats[-1][:_BURST_SAMPLES] += 4 * _make_burst(rng, _BURST_SAMPLES)
    sound = np.concatenate(beats)
    return (0.08 * sound / sound.std()).astype(np.float32)


def _make_burst(rng: np.random.Generator, length: int, taps: int = 1) -> np.ndarray:
    """Return exponentially decaying noise with a peak of 1, low-passed by a `taps`-point boxcar."""
    noise = np.convolve(rng.normal(size=length), np.ones(taps), "same")
    burst = noise * np.logspace(0, -2, length)
    return burst / np.abs(burst).max()


def _scatter_bursts(
    rng: np.random.Generator, gap_seconds: tuple[float, float], length: int, peak: float
) -> np.ndarray:
    sound = rng.normal(0, 3e-4, 10 * SAMPLE_RATE)
    start = SAMPLE_RATE // 2
    while start < len(sound) - length:
        sound[start : start + length] += peak * rng.uniform(0.4, 1) * _make_burst(rng, length)
        start += int(rng.uniform(*gap_seconds) * SAMPLE_RATE)
    return sound.astype(np.float32)


def _concatenate(recordings: Sequence[Recording], rng: np.random.Generator) -> Recording:
    """Concatenate in random order, with pauses of 0.2 to 2 s and levels up to 40 dB apart."""
    parts, texts = [], []
    for index in rng.permutation(len(recordings)).tolist():
        samples, text = recordings[index]
        peak = 0.9 * 10 ** (rng.uniform(-40, 0) / 20)
        pause = np.zeros(int(rng.uniform(0.2, 2) * SAMPLE_RATE))
        parts += [samples * peak / np.abs(samples).max(), pause]
        texts.append(text)
    return np.concatenate(parts).astype(np.float32), " ".join(texts)


def _cut_single_words(clips: Sequence[Clip]) -> list[Recording]:
    words = [(clip, word) for clip in clips for word in clip.words if word.end - word.start > 0.25]
    recordings = []
    for clip, word in words[:: max(len(words) // _SINGLE_WORD_COUNT, 1)][:_SINGLE_WORD_COUNT]:
        samples = clip.samples[int(word.start * SAMPLE_RATE) : int(word.end * SAMPLE_RATE)]
        recordings.append((np.pad(samples, SAMPLE_RATE), word.text))
    return recordings
