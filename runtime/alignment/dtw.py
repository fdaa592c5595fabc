"""Dynamic time warping of tokens against frames, and the two published alignments built on it."""

import numpy as np

_MEDIAN_WIDTH = 7


def compute_dtw_path(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's first and last frame on the minimum-cost path through `cost`.

    Ties go to the diagonal, then to the previous row, then to the previous frame.
    """
    row_count, frame_count = cost.shape
    total = np.full((row_count + 1, frame_count + 1), np.inf)
    total[0, 0] = 0
    cumulative = np.cumsum(cost, axis=1, dtype=np.float64)
    for row in range(row_count):
        # Frames k to j of this row cost cumulative[j] - cumulative[k - 1].
        entry_cost = np.minimum(total[row, :-1], total[row, 1:]) - (cumulative[row] - cost[row])
        total[row + 1, 1:] = cumulative[row] + np.minimum.accumulate(entry_cost)

    first, last = np.zeros(row_count, int), np.full(row_count, -1)
    row, frame = row_count, frame_count
    while row and frame:
        first[row - 1], last[row - 1] = frame - 1, max(last[row - 1], frame - 1)
        diagonal = total[row - 1, frame - 1]
        above = total[row - 1, frame]
        left = total[row, frame - 1]
        if diagonal <= above and diagonal <= left:
            row, frame = row - 1, frame - 1
        elif above <= left:
            row -= 1
        else:
            frame -= 1
    return first, last


def token_spans(
    attention: np.ndarray, count: int, frame_seconds: float, method: str = "whisper"
) -> list[tuple[float, float]]:
    """Return the start and end of the first `count` tokens, from [steps, ..., frames] attention.

    "whisper" standardizes each head over the tokens and "moonshine" over the frames.
    """
    if method not in ("whisper", "moonshine"):
        raise ValueError(f'method must be "whisper" or "moonshine", got {method!r}')
    frame_count = attention.shape[-1]
    scores = compute_published_scores(attention.reshape(len(attention), -1, frame_count), method)
    first, last = compute_dtw_path(-scores)
    ends = last + 1 if method == "moonshine" else np.append(first[1:], frame_count)
    return [(float(first[i] * frame_seconds), float(ends[i] * frame_seconds)) for i in range(count)]


def compute_published_scores(attention: np.ndarray, method: str) -> np.ndarray:
    """Standardize, median-filter and average [steps, heads, frames] into [steps, frames]."""
    axis = -1 if method == "moonshine" else 0
    std = attention.std(axis, keepdims=True)
    scores = (attention - attention.mean(axis, keepdims=True)) / np.where(std, std, 1e-10)
    frame_count = scores.shape[-1]
    half = _MEDIAN_WIDTH // 2
    left_indices = np.minimum(np.arange(half, 0, -1), frame_count - 1)
    right_indices = np.maximum(frame_count - 2 - np.arange(half), 0)
    padded = scores[..., np.concatenate([left_indices, np.arange(frame_count), right_indices])]
    return np.stack([_apply_median_filter(row, frame_count).mean(axis=0) for row in padded])


def _apply_median_filter(padded: np.ndarray, frame_count: int) -> np.ndarray:
    """Take the median by a partial bubble sort, which on whole rows is far faster than a sort."""
    taps = [padded[:, start : start + frame_count] for start in range(_MEDIAN_WIDTH)]
    largest = taps[0]
    for _ in range(_MEDIAN_WIDTH // 2 + 1):
        largest = taps.pop()
        for index, tap in enumerate(taps):
            taps[index], largest = np.minimum(tap, largest), np.maximum(tap, largest)
    return largest
