"""The segments that a streaming export is validated on, each with its PyTorch reference."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.streaming.contract import MAX_STEPS, STEP_SAMPLES
from ...upstream.streaming_source import StreamingSource
from ..clips import (
    AUGMENTATIONS,
    CLEAN,
    LONG,
    USER_AUDIO,
    Audio,
    check_language,
    describe_speech,
    load_tuning_audio,
    load_validation_audio,
)
from ..pytorch_reference import PyTorchReference

_MAX_SAMPLES = MAX_STEPS * STEP_SAMPLES
_CLIPS_PER_CONDITION = 2
# References are cached for the next format or attempt. The cap bounds memory for many user clips.
_CACHE_SIZE = 16


class CheckSegment(NamedTuple):
    label: str
    condition: str
    samples: np.ndarray


def build_segments(audio: Audio, with_augmentations: bool) -> list[CheckSegment]:
    """The first is one step long, and the last has the maximum length."""
    first_clip = audio[CLEAN][0]
    start = max(int(np.abs(first_clip).argmax()) - STEP_SAMPLES // 2, 0)
    segments = [CheckSegment("the one-step segment", CLEAN, first_clip[start:][:STEP_SAMPLES])]
    for condition, clips in audio.items():
        if condition == LONG or (condition in AUGMENTATIONS and not with_augmentations):
            continue
        selected = clips if condition == USER_AUDIO else clips[:_CLIPS_PER_CONDITION]
        for index, clip in enumerate(selected):
            length = min(len(clip), _MAX_SAMPLES)
            if length % STEP_SAMPLES == 0:
                # One sample short of a whole step, so that the padding is always tested.
                length -= 1
            segments.append(CheckSegment(f"{condition} clip {index}", condition, clip[:length]))
    return [*segments, CheckSegment("the longest segment", LONG, audio[LONG][0][:_MAX_SAMPLES])]


def build_tuning_references(source: StreamingSource) -> list[tuple[CheckSegment, PyTorchReference]]:
    """Return the segments for the mixed-precision search, which validation never uses."""
    segments = build_segments(load_tuning_audio(source.variant.language), with_augmentations=True)
    return [(segment, PyTorchReference(source.model, segment.samples)) for segment in segments]


class References:
    def __init__(
        self, source: StreamingSource, audio_paths: Sequence[Path], with_augmentations: bool
    ) -> None:
        self.source = source
        language = source.variant.language
        self.audio = load_validation_audio(language, audio_paths)
        self.segments = build_segments(self.audio, with_augmentations)
        self.language_checks = check_language(self.audio, language)
        speech_label = describe_speech(self.audio, language)
        self.label = f"transformers on {len(self.segments)} segments of {speech_label}"
        self._cache: dict[str, PyTorchReference] = {}

    def __iter__(self) -> Iterator[tuple[CheckSegment, PyTorchReference]]:
        for segment in self.segments:
            cached = self._cache.get(segment.label)
            reference = cached or PyTorchReference(self.source.model, segment.samples)
            if len(self._cache) < _CACHE_SIZE:
                self._cache[segment.label] = reference
            yield segment, reference
