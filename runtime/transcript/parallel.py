"""Batched, multithreaded transcription of several recordings, with results in input order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from ..audio.segments import Segment, find_speech_segments
from ..decoding import Recognizer
from ..errors import MoonshineError
from .calibrated import transcribe_segments
from .options import TranscriptionOptions
from .published import split_into_windows, transcribe_window
from .results import SegmentResult, fix_capitalization

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_IndexedSegment = tuple[int, Segment]
# A batch is padded to its longest segment, so this many batches' segments are sorted by length.
_SORT_WINDOW_BATCHES = 4
# Each worker holds one segment's activations, and more workers only contend for memory.
_MAX_WORKERS = 8


class Recordings:
    """Each of `recordings` is an iterable of sample blocks, and is read lazily."""

    def __init__(
        self,
        model: Recognizer,
        recordings: Iterable[Iterable[np.ndarray]],
        options: TranscriptionOptions,
    ) -> None:
        options.validate_for(model)
        is_calibrated = options.method == "calibrated"
        self._split = find_speech_segments if is_calibrated else split_into_windows
        self._max_seconds = options.get_max_seconds(model)
        # The recording index of each segment or window whose results have not been yielded yet.
        self._pending_indices: deque[int] = deque()
        self._read_errors: dict[int, Exception] = {}
        self._model_error: Exception | None = None
        self._peeked: list[SegmentResult] | None = None
        parts = self._split_recordings(recordings)
        if is_calibrated:
            transcribe = partial(transcribe_segments, options=options)
            self._results = map_in_batches(transcribe, model, parts)
        else:
            transcribe = partial(transcribe_window, options=options)
            self._results = map_in_parallel(transcribe, model, parts)

    def iter_results(self, index: int) -> Iterator[SegmentResult]:
        """Yield the results of recording `index`, or raise its read error. Call in index order."""
        return fix_capitalization(self._iter_raw_results(index))

    def _iter_raw_results(self, index: int) -> Iterator[SegmentResult]:
        while (results := self._peek_results()) is not None and self._pending_indices[0] <= index:
            self._peeked = None
            if self._pending_indices.popleft() == index:
                yield from results
        if index in self._read_errors:
            raise self._read_errors.pop(index)

    def _peek_results(self) -> list[SegmentResult] | None:
        # A generator that has raised appears exhausted, so later recordings would seem silent.
        if self._model_error:
            raise self._model_error
        if self._peeked is None:
            try:
                self._peeked = next(self._results, None)
            except Exception as error:
                self._model_error = error
                raise
        return self._peeked

    def _split_recordings(self, recordings: Iterable[Iterable[np.ndarray]]) -> Iterator[Any]:
        for index, blocks in enumerate(recordings):
            try:
                for part in self._split(blocks, self._max_seconds):
                    self._pending_indices.append(index)
                    yield part
            except (MoonshineError, OSError) as error:
                self._read_errors[index] = error


def map_in_batches(
    function: Callable[[Recognizer, Sequence[Segment]], list[_Result]],
    model: Recognizer,
    segments: Iterator[Segment],
) -> Iterator[_Result]:
    """Apply `function`, which returns one result per segment, and yield results in input order."""

    def run_batch(model: Recognizer, batch: list[_IndexedSegment]) -> list[tuple[int, _Result]]:
        results = function(model, [segment for _, segment in batch])
        return [(index, result) for (index, _), result in zip(batch, results, strict=True)]

    completed: dict[int, _Result] = {}
    next_index = 0
    batches = _iter_batches(enumerate(segments), model.batch_size, get_worker_count(model))
    for results in map_in_parallel(run_batch, model, batches):
        completed.update(results)
        while next_index in completed:
            yield completed.pop(next_index)
            next_index += 1


def _iter_batches(
    segments: Iterator[_IndexedSegment], batch_size: int, worker_count: int
) -> Iterator[list[_IndexedSegment]]:
    window_size = batch_size * max(_SORT_WINDOW_BATCHES, worker_count) if batch_size > 1 else 1
    while window := list(islice(segments, window_size)):
        # Longest first, so that the workers finish at about the same time.
        window.sort(key=lambda item: -item[1].seconds)
        worker_seconds = sum(segment.seconds for _, segment in window) / worker_count
        batch: list[_IndexedSegment] = []
        for index, segment in window:
            seconds = sum(member.seconds for _, member in batch) + segment.seconds / 2
            if len(batch) == batch_size or (batch and seconds > worker_seconds):
                yield batch
                batch = []
            batch.append((index, segment))
        yield batch


def get_worker_count(model: Recognizer) -> int:
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return model.threads or min(cpu_count or 1, _MAX_WORKERS)


def map_in_parallel(
    function: Callable[[Recognizer, _Item], _Result], model: Recognizer, items: Iterator[_Item]
) -> Iterator[_Result]:
    """Run a single item on all threads, or several on one thread each, which scales far better."""
    head = list(islice(items, 2))
    worker_count = get_worker_count(model)
    if len(head) < 2 or worker_count == 1:
        for item in chain(head, items):
            yield function(model, item)
        return
    shared_model = model.to_single_threaded()
    pool = ThreadPoolExecutor(worker_count)
    pending = deque[Future[_Result]]()
    try:
        for item in chain(head, items):
            pending.append(pool.submit(function, shared_model, item))
            if len(pending) > 3 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
