"""The interface of a speech model, greedy decoding, and its stopping criteria."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from .errors import MoonshineError
from .files import CONFIG_FILE
from .text.tokens import BOS_ID, EOS_ID, Tokens

# Called with the tokens so far and their attention rows. Returns True to stop decoding.
StoppingCriterion = Callable[[list[int], list[np.ndarray]], bool]
# Tokens whose logit is further than this below the maximum have negligible probability.
_LOGIT_RANGE = 9.0
_TOP_K = 8
# A multi-token call costs about as much as three single-token calls.
_MIN_PROPOSAL_TOKENS = 3
# The window around the draft cursor that is searched for the last accepted token.
_DRAFT_LEFT = 2
_DRAFT_RIGHT = 9
_MIN_REPETITION_TOKENS = 6
_MIN_ADVANCE_SECONDS = 0.06


@dataclass(frozen=True)
class AlignmentHeads:
    """Head indices (layer * num_heads + head) that track the speech, and their lag in seconds."""

    heads: tuple[int, ...] = ()
    offset: float = 0.0

    @classmethod
    def from_config(cls, config: dict[str, Any], config_path: Path) -> "AlignmentHeads":
        section = config.get("alignment") or {}
        try:
            numbers = [float(head) for head in section.get("heads", ())]
            heads = tuple(map(int, numbers))
            offset = float(section.get("offset_seconds", 0))
            head_count = int(config["num_layers"]) * int(config["num_heads"]) if heads else 0
            is_valid = all(number in range(head_count) for number in numbers)
        except (AttributeError, TypeError, ValueError, KeyError, OverflowError):
            heads = ()
            offset = 0.0
            is_valid = False
        if not is_valid or not abs(offset) <= 1:
            raise MoonshineError(
                f'"alignment" in {config_path} needs "heads" below num_layers x num_heads and '
                '"offset_seconds" from -1 to 1. Correct it, or remove it to use all heads.'
            )
        return cls(heads, offset)

    def pool(self, row: np.ndarray) -> np.ndarray:
        """Average `row` [heads, frames] over `self.heads`. A 1-D `row` is already pooled."""
        if row.ndim == 1:
            return row
        return (row[list(self.heads)] if self.heads else row).mean(axis=0)


def find_config_mismatch(config: Mapping[str, Any], runtime_config: Mapping[str, Any]) -> str:
    """Describe the first key present in both configs with different values, or return ""."""
    for key, expected in runtime_config.items():
        # Editors and scripts convert numbers to strings, and 8 to 8.0.
        if key in config and config[key] != expected and str(config[key]) != str(expected):
            if isinstance(expected, dict | list):
                return f'{CONFIG_FILE} and the model differ in "{key}"'
            return f"{CONFIG_FILE} has {key} {config[key]!r}, but the model has {expected!r}"
    return ""


def require_config_matches(
    config: Mapping[str, Any], runtime_config: Mapping[str, Any], directory: Path
) -> None:
    if mismatch := find_config_mismatch(config, runtime_config):
        raise MoonshineError(f"In {directory}, {mismatch}. Restore it, or export again.")


@dataclass
class Decoded:
    """One segment's text tokens, with a [heads, frames] attention row for each.

    If the model emitted EOS, `attention` has one more entry, for the EOS token.
    """

    tokens: list[int] = field(default_factory=list)
    attention: list[np.ndarray] = field(default_factory=list)
    reached_eos: bool = True
    # For each token, the top-k candidate ids and their probabilities.
    top_probabilities: list[dict[int, float]] = field(default_factory=list)

    def truncate(self, count: int, reached_eos: bool) -> "Decoded":
        top_probabilities = self.top_probabilities[:count]
        return Decoded(self.tokens[:count], self.attention[:count], reached_eos, top_probabilities)


class DecodeRequest(NamedTuple):
    samples: np.ndarray
    max_new_tokens: int
    stopping_criterion: StoppingCriterion | None = None


class Recognizer(Protocol):
    tokens: Tokens
    alignment_heads: AlignmentHeads
    language: str
    token_rate: float
    max_seconds: float
    frame_seconds: float
    has_attention: bool
    stand_in: bool
    threads: int
    # The preferred number of requests per `decode_batch` call.
    batch_size: int = 1

    @property
    def size(self) -> int:
        """The total size of the model's files in bytes."""
        ...

    def decode(
        self,
        samples: np.ndarray,
        max_new_tokens: int,
        stopping_criterion: StoppingCriterion | None = None,
    ) -> Decoded:
        """Decode greedily for at most `max_new_tokens` steps."""
        ...

    def decode_batch(self, requests: Sequence[DecodeRequest]) -> list[Decoded]:
        """Decode batch-invariantly. Attention rows may be pooled over `alignment_heads`."""
        return [self.decode(*request) for request in requests]

    def compute_forced_attention(
        self, samples: np.ndarray, texts: list[list[int]]
    ) -> list[list[np.ndarray]]:
        """Teacher-force each of `texts`, and return its attention rows up to the token limit."""
        ...

    def load(self) -> None:
        """Load the graphs eagerly, and validate config.json against them."""
        ...

    def to_single_threaded(self) -> "Recognizer":
        """Return a model for worker threads to share, each decoding its own segments."""
        ...


class Prediction(NamedTuple):
    """For each input token: the next token and, if available, its attention row and logits."""

    tokens: Sequence[int]
    attention: Any = None
    logits: np.ndarray | None = None

    @classmethod
    def from_logits(cls, logits: np.ndarray, rows: Any = None) -> "Prediction":
        return cls(logits.argmax(axis=1).tolist(), rows, logits)


# Called with the input tokens and the position of the first.
Predict = Callable[[list[int], int], Prediction]


def decode_greedily(
    predict: Predict,
    max_new_tokens: int,
    stopping_criterion: StoppingCriterion | None = None,
    block: int = 1,
    draft: Sequence[int] = (),
) -> Decoded:
    """Decode up to `max_new_tokens`, verifying `draft` speculatively in calls of `block` tokens."""
    decoded = Decoded(reached_eos=False)
    last_token = BOS_ID
    # The index in `draft` that follows the accepted tokens. It is valid only if `is_synced`.
    cursor = 0
    is_synced = True
    while (position := len(decoded.tokens)) < max_new_tokens:
        has_proposal = is_synced and len(draft) - cursor >= _MIN_PROPOSAL_TOKENS
        proposal = list(draft[cursor:]) if has_proposal else []
        proposal = proposal[: min(block, max_new_tokens - position) - 1]
        prediction = predict([last_token, *proposal], position)
        for index, last_token in enumerate(prediction.tokens):
            if not _append_prediction(decoded, prediction, index, stopping_criterion):
                return decoded
            if proposal[index : index + 1] != [last_token]:
                break
            cursor += 1
        nearby = range(max(cursor - _DRAFT_LEFT, 0), min(cursor + _DRAFT_RIGHT, len(draft)))
        matches = [index for index in nearby if draft[index] == last_token]
        if is_synced := bool(matches):
            cursor = min(matches, key=lambda index, center=cursor: abs(index - center)) + 1
    return decoded


def decode_batch_greedily(
    predict: Callable[[list[int], list[int]], Prediction], requests: Sequence[DecodeRequest]
) -> list[Decoded]:
    """Decode `requests` as a batch, one token per sequence per call.

    `predict` receives each unfinished sequence's last token and its index in the previous batch.
    """
    results = [Decoded(reached_eos=False) for _ in requests]
    unfinished = list(zip(results, requests, strict=True))
    active = [index for index, request in enumerate(requests) if request.max_new_tokens > 0]
    while unfinished := [unfinished[index] for index in active]:
        last_tokens = [(decoded.tokens or [BOS_ID])[-1] for decoded, _ in unfinished]
        prediction = predict(last_tokens, active)
        active = [
            index
            for index, (decoded, request) in enumerate(unfinished)
            if _append_prediction(decoded, prediction, index, request.stopping_criterion)
            and len(decoded.tokens) < request.max_new_tokens
        ]
    return results


def _append_prediction(
    decoded: Decoded,
    prediction: Prediction,
    index: int,
    stopping_criterion: StoppingCriterion | None,
) -> bool:
    """Append `prediction.tokens[index]` to `decoded`, and return whether decoding continues."""
    token = prediction.tokens[index]
    if prediction.attention is not None:
        decoded.attention.append(prediction.attention[index])
    decoded.reached_eos = token == EOS_ID
    if decoded.reached_eos:
        return False
    decoded.tokens.append(token)
    if prediction.logits is not None:
        decoded.top_probabilities.append(_compute_top_k(prediction.logits[index], token))
    return not (stopping_criterion and stopping_criterion(decoded.tokens, decoded.attention))


def _compute_top_k(logits: np.ndarray, top_token: int) -> dict[int, float]:
    token_ids = np.flatnonzero(logits >= logits[top_token] - _LOGIT_RANGE)
    weights = np.exp(logits[token_ids] - logits[top_token])
    # With flat logits, as from random weights, the whole vocabulary is within _LOGIT_RANGE.
    top = np.argsort(-weights)[:_TOP_K]
    return dict(zip(token_ids[top].tolist(), (weights[top] / weights.sum()).tolist(), strict=True))


def find_attended_frame(row: np.ndarray, alignment_heads: AlignmentHeads) -> int:
    """Return the index of the frame with the highest pooled attention in `row`."""
    return int(alignment_heads.pool(row).argmax())


class RepetitionDetector:
    """A stopping criterion: repeated tokens attend to the same frames as their previous copy."""

    def __init__(self, alignment_heads: AlignmentHeads, frame_seconds: float) -> None:
        self.alignment_heads = alignment_heads
        self.min_advance = _MIN_ADVANCE_SECONDS / frame_seconds
        self.repetition_start: int | None = None

    def __call__(self, tokens: list[int], rows: list[np.ndarray]) -> bool:
        for period in range(1, len(tokens) // 2 + 1):
            if tokens[-1] != tokens[-1 - period] or not rows:
                continue
            # Compare whole periods, with enough tokens that an outlier cannot decide the median.
            span = -(-_MIN_REPETITION_TOKENS // period) * period
            if tokens[-span:] == tokens[-span - period : -period]:
                recent_rows = rows[-span - period :]
                frames = [find_attended_frame(row, self.alignment_heads) for row in recent_rows]
                if np.median(np.subtract(frames[period:], frames[:-period])) < self.min_advance:
                    self.repetition_start = len(tokens) - span
                    return True
        return False


def count_repeated_tail(tokens: list[int], min_copies: int, periods: range) -> int:
    """Count trailing tokens after the first copy of a pattern with at least `min_copies` copies."""
    for period in periods:
        length = period * min_copies
        if length <= len(tokens) and tokens[-length:] == tokens[-period:] * min_copies:
            count = period * (min_copies - 1)
            while (
                count + period < len(tokens) and tokens[-count - 1] == tokens[-count - 1 - period]
            ):
                count += 1
            return count
    return 0
