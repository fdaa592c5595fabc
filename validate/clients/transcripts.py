"""Comparison of a real client's transcripts with our decoding of the same files."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Prefix

from ...catalog.validation_report import Check, Metric, build_check
from ...runtime.audio.samples import SAMPLE_RATE, to_int16, write_numbered_wavs, write_wav
from ...runtime.decoding import Decoded
from ...runtime.text.tokens import Tokens
from ..runner import strip_directory
from ..scoring import count_errors, split_units
from ..thresholds import WORDS_DIFFERING
from .drivers import ClientError, Driver, Request

_MAX_ERROR_RATE = 0.1
# With fewer words, an error rate of _MAX_ERROR_RATE is indistinguishable from 0.
_MIN_COMPARED_WORDS = 10
# With speculative decoding, the SDK's live word timestamps are wrong and it caps at 6.5 tokens/s.
NO_SPECULATION = (("use_speculative_decoding", "false"),)
# Loading and a few short clips take seconds.
TIMEOUT_SECONDS = 180.0
# Below this ratio of the top two probabilities, another runtime's numerical error may
# legitimately select the second token.
_NEAR_TIE_RATIO = 2.7


class ReferenceTranscript(NamedTuple):
    """A clip and our transcript. `low_margin_prefixes` are its prefixes before each near tie."""

    samples: np.ndarray
    text: str
    low_margin_prefixes: tuple[str, ...] = ()

    @classmethod
    def from_audio(
        cls, samples: np.ndarray, decode: Callable[[np.ndarray], Decoded], tokens: Tokens
    ) -> ReferenceTranscript:
        # The client receives the clip as 16-bit PCM.
        decoded = decode(to_int16(samples) / np.float32(32768))
        ranked = ([*sorted(top.values(), reverse=True), 0] for top in decoded.top_probabilities)
        positions = [i for i, top in enumerate(ranked) if top[0] < _NEAR_TIE_RATIO * top[1]]
        if len(decoded.tokens) - 1 in positions:
            positions.append(len(decoded.tokens))
        # Without EOS, each client stops at its own max_new_tokens, which is close to ours.
        if not decoded.reached_eos:
            positions += range(len(decoded.tokens) * 3 // 4, len(decoded.tokens) + 1)
        prefixes = (tokens.text(decoded.tokens[:position]) for position in positions)
        return cls(samples, tokens.text(decoded.tokens), tuple(prefixes))

    def count_differences(self, text: str, language: str) -> tuple[int, int]:
        """Return the error and word counts. Comparison stops where `text` diverges at a tie."""
        expected, actual = split_units(self.text, language), split_units(text, language)
        common_length = Prefix.similarity(expected, actual)
        # A token may continue the last word, or start the next.
        lengths = (len(split_units(prefix, language)) for prefix in self.low_margin_prefixes)
        if text and any(length - common_length in (0, 1) for length in lengths):
            return 0, common_length
        return count_errors(self.text, text, language)


def check_client(
    driver: Driver,
    request: Request,
    files: list[str],
    clips: Sequence[ReferenceTranscript],
    language: str,
) -> Check:
    name = f"runs in {driver.name}" + (", live" if request.live else "")
    if not (version := driver.get_version()):
        note = f"{driver.missing_reason}, and then `check`"
        return Check(name, files, "not run", note=note)
    details = {
        "runtime": f"{driver.package} {version}",
        "reference": f"our own decoding of {len(clips)} short clips",
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        paths = write_numbered_wavs(Path(temp_directory), (clip.samples for clip in clips))
        try:
            results = driver.run(replace(request, whole=True), paths, TIMEOUT_SECONDS)
            error = _find_timestamp_error(driver, request, clips[0].samples, paths[0])
        except ClientError as exception:
            error = strip_directory(exception, request.folder)
            return build_check(name, files, (), error, **details)
    texts = [result["text"].strip() for result in results]
    counts = [
        clip.count_differences(text, language) for clip, text in zip(clips, texts, strict=True)
    ]
    error_count, word_count = map(sum, zip(*counts, strict=True))
    error_rate = Metric(WORDS_DIFFERING, error_count / max(word_count, 1), _MAX_ERROR_RATE)
    if error_rate.is_failed:
        worst = counts.index(max(counts))
        error = f"it transcribed {texts[worst][:80]!r}, expected {clips[worst].text[:80]!r}"
    elif word_count < _MIN_COMPARED_WORDS and not error:
        note = (
            f"{driver.name} ran, but its text was not compared: only {word_count} words precede a "
            f"near tie, and the check needs {_MIN_COMPARED_WORDS}"
        )
        return Check(name, files, "not run", runtime=details["runtime"], note=note)
    metrics = [error_rate, Metric("words compared", word_count)]
    return build_check(name, files, metrics, error, **details)


def _find_timestamp_error(driver: Driver, request: Request, samples: np.ndarray, path: Path) -> str:
    """The SDK returns word timestamps only for a completed segment from its own VAD."""
    if not driver.is_sdk:
        return ""
    write_wav(path, np.pad(samples, (0, SAMPLE_RATE)))
    timed_request = replace(request, word_times=True, options=NO_SPECULATION)
    (result,) = driver.run(timed_request, [path], TIMEOUT_SECONDS)
    timed = [word for word, start, end in result["words"] if start <= end > 0]
    if len(timed) < len(result["text"].split()) / 2:
        return f"it returned timestamps for only {len(timed)} words of {result['text'][:80]!r}"
    return ""
