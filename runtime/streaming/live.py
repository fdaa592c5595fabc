"""Incremental transcription of live audio."""

from dataclasses import dataclass

import numpy as np

from ..audio.samples import SAMPLE_RATE, SampleConverter
from ..audio.segments import Segment, find_quietest_frame
from ..audio.vad import HOP, detect_voice_activity
from ..decoding import Recognizer, RepetitionDetector
from ..errors import UsageError
from ..text.tokens import compute_max_new_tokens
from ..text.words import Chunk, is_spoken
from ..transcript.calibrated import build_segment_result, transcribe_segments
from ..transcript.options import TranscriptionOptions
from ..transcript.results import SegmentResult
from .contract import FRAME_SECONDS, STEP_SAMPLES, compute_max_decode_steps
from .model import StreamingRecognizer, StreamProtocol
from .stream import split_into_steps

_VAD_FRAMES_PER_STEP = STEP_SAMPLES // HOP
# The number of previous steps that VAD gets as context.
_HISTORY_STEPS = 6
# In 10 ms VAD frames: the speech that opens a segment, and the silence that finalizes it.
_MIN_ONSET_FRAMES = 4
_ENDPOINT_FRAMES = 60
# A full segment is cut at the quietest frame in this many last steps. The rest starts the next.
_CUT_SEARCH_STEPS = 6


@dataclass(frozen=True)
class Update:
    """A segment's current text. It replaces the previous update. A final update has `passage`."""

    text: str
    start: float
    passage: SegmentResult | None = None

    @property
    def is_final(self) -> bool:
        return self.passage is not None

    @property
    def words(self) -> list[Chunk]:
        return self.passage.chunks if self.passage else []


class LiveTranscriber:
    """Accepts audio in blocks of any size, and processes it in whole steps of 0.5 s.

    The audio is 16 kHz mono float samples. With `sample_rate`, it may also be integer or stereo.
    """

    def __init__(
        self,
        model: Recognizer,
        options: TranscriptionOptions | None = None,
        sample_rate: int | None = None,
    ) -> None:
        if not isinstance(model, StreamingRecognizer):
            raise UsageError(
                "Live transcription needs a streaming export, from `moonshine-export streaming`."
            )
        self.model = model
        self.options = options or TranscriptionOptions()
        if self.options.method != "calibrated" or self.options.normalize:
            raise UsageError("Live transcription takes neither --method nor --normalize.")
        self.options.validate_for(model)
        self._rate = self.options.get_token_rate(model)
        self._max_steps = int(self.options.get_max_seconds(model) * SAMPLE_RATE) // STEP_SAMPLES
        self._converter = SampleConverter(sample_rate)
        self._buffer = np.zeros(0, np.float32)
        self._history: list[np.ndarray] = []
        self._sample_count = 0
        self._stream: StreamProtocol | None = None
        # The open segment's audio or, between segments, the last step, which may contain an onset.
        self._samples = np.zeros(0, np.float32)
        self._draft: list[int] = []

    @property
    def seconds_heard(self) -> float:
        return self._sample_count / SAMPLE_RATE

    def push(self, samples: np.ndarray) -> list[Update]:
        return self._process_samples(self._converter.convert(samples))

    def _process_samples(self, samples: np.ndarray) -> list[Update]:
        self._buffer = np.concatenate([self._buffer, samples])
        updates = []
        while len(self._buffer) >= STEP_SAMPLES:
            chunk, self._buffer = self._buffer[:STEP_SAMPLES], self._buffer[STEP_SAMPLES:]
            updates += self._process_step(chunk, is_last=False)
        return updates

    def finish(self) -> list[Update]:
        """Flush the buffered audio, and finalize the open segment."""
        updates = self._process_samples(self._converter.finish())
        chunk, self._buffer = self._buffer, self._buffer[:0]
        return updates + self._process_step(chunk, is_last=True)

    def _process_step(self, chunk: np.ndarray, is_last: bool) -> list[Update]:
        self._history = [*self._history[-_HISTORY_STEPS:], chunk]
        speech = detect_voice_activity(np.concatenate(self._history)).speech
        self._samples = np.concatenate([self._samples, chunk])
        self._sample_count += len(chunk)
        segment_speech = speech[max(len(speech) - len(self._samples) // HOP, 0) :]
        if self._stream is None and segment_speech.sum() < _MIN_ONSET_FRAMES:
            self._samples = chunk[:0] if is_last else chunk
            return []
        is_full = len(self._samples) > self._max_steps * STEP_SAMPLES
        updates = self._finalize(self._find_cut()) if is_full else []
        if is_last or not speech[-_ENDPOINT_FRAMES:].any():
            return updates + self._finalize(len(self._samples))
        stream = self._encode_prefix(len(self._samples) // STEP_SAMPLES * STEP_SAMPLES)
        max_new_tokens = compute_max_decode_steps(stream.memory_length * FRAME_SECONDS, self._rate)
        self._draft = self.model.decode_stream(
            stream, max_new_tokens, self._draft, with_probabilities=False
        ).tokens
        text = self.model.tokens.text(self._draft)
        return [*updates, Update(text if is_spoken(text) else "", self._get_start())]

    def _encode_prefix(self, count: int) -> StreamProtocol:
        """Encode the open segment's first `count` samples, reusing its stream if possible."""
        if self._stream is None or self._stream.steps * STEP_SAMPLES > count:
            self._stream = self.model.new_stream()
        for chunk in split_into_steps(self._samples[self._stream.steps * STEP_SAMPLES : count]):
            self._stream.step(chunk)
        return self._stream

    def _find_cut(self) -> int:
        level = detect_voice_activity(self._samples).level
        first_step = self._max_steps - min(_CUT_SEARCH_STEPS, self._max_steps // 2)
        start, end = first_step * _VAD_FRAMES_PER_STEP, self._max_steps * _VAD_FRAMES_PER_STEP
        return find_quietest_frame(level, start, end) * HOP

    def _finalize(self, count: int) -> list[Update]:
        samples = self._samples[:count]
        start = self._get_start()
        stream = self._encode_prefix(count)
        stream.flush()
        detector = RepetitionDetector(self.model.alignment_heads, FRAME_SECONDS)
        max_new_tokens = compute_max_new_tokens(count / SAMPLE_RATE, self._rate)
        decoded = self.model.decode_stream(stream, max_new_tokens, self._draft, detector)
        # Without EOS or without tokens, the segment gets the retries of file transcription.
        if decoded.reached_eos and decoded.tokens:
            results = [build_segment_result(self.model, decoded, samples, start)]
        else:
            segment = Segment(round(start * SAMPLE_RATE), samples, detect_voice_activity(samples))
            (results,) = transcribe_segments(self.model, [segment], self.options)
        self._samples = self._samples[count:]
        self._stream = None
        self._draft = []
        return [Update(result.text, result.start_seconds, result) for result in results]

    def _get_start(self) -> float:
        return (self._sample_count - len(self._samples)) / SAMPLE_RATE
