"""The encoder state and KV caches of one segment in a streaming export."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..engine import Engine
from .contract import (
    DECODER,
    ENCODER,
    MAX_STEPS,
    MAX_TOKENS,
    MEMORY_FRAMES,
    STEP_FRAMES,
    STEP_SAMPLES,
    Contract,
    DecoderBucket,
)


class StackedCaches:
    """The anira contract's KV caches: all layers stacked in one tensor of the maximum capacity."""

    size = (MEMORY_FRAMES, MAX_TOKENS)

    def __init__(self, contract: Contract) -> None:
        inputs, _ = contract.get_signatures()[DECODER]
        self.feed = {p.name: np.zeros(p.shape, p.dtype) for p in inputs if len(p.shape) == 5}

    def read(self, cache: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the "self" or "cross" keys and values as [layers, heads, capacity, size] views."""
        return self.feed[f"k_{cache}"][:, 0], self.feed[f"v_{cache}"][:, 0]

    def ensure_capacity(self, frames: int, tokens: int) -> None:
        """Do nothing, since the caches are allocated at the maximum capacity."""


class LayerCaches:
    """The fast contract's KV caches: per layer, keys transposed, sized to the smallest bucket."""

    def __init__(self, contract: Contract, buckets: Iterable[DecoderBucket]) -> None:
        self.contract = contract
        self.sizes = sorted({(bucket.frames, bucket.capacity) for bucket in buckets})
        self.size = (0, 0)
        self.feed = {}
        self._stacks: dict[str, np.ndarray] = {}
        self.ensure_capacity(1, 1)

    def read(self, cache: str) -> tuple[np.ndarray, np.ndarray]:
        return self._stacks[f"k_{cache}"].swapaxes(2, 3), self._stacks[f"v_{cache}"]

    def ensure_capacity(self, frames: int, tokens: int) -> None:
        """Grow to the smallest bucket that fits. This happens at most twice per segment."""
        if frames <= self.size[0] and tokens <= self.size[1]:
            return
        self.size = next(size for size in self.sizes if frames <= size[0] and tokens <= size[1])
        leading_dims = (self.contract.num_layers, self.contract.num_heads)
        size = self.contract.head_size
        for cache, length in zip(("cross", "self"), self.size, strict=True):
            for name, shape in ((f"k_{cache}", (size, length)), (f"v_{cache}", (length, size))):
                old, new = self._stacks.get(name), np.zeros(leading_dims + shape, np.float32)
                if old is not None:
                    new[tuple(map(slice, old.shape))] = old
                self._stacks[name] = new
                self.feed |= {f"{name}_{layer}": tensor for layer, tensor in enumerate(new)}


class Stream:
    """`buckets` holds the decoder buckets by graph name. `get_engine` returns a graph's engine."""

    def __init__(
        self,
        contract: Contract,
        buckets: Mapping[str, DecoderBucket],
        get_engine: Callable[[str], Engine],
    ) -> None:
        self.contract = contract
        self.buckets = buckets
        self.get_engine = get_engine
        self.states = {
            spec.name: np.zeros(spec.shape, np.float32) for spec in contract.get_state_specs()
        }
        self.caches = (
            LayerCaches(contract, buckets.values()) if contract.is_fast else StackedCaches(contract)
        )
        self.max_block_size = max(bucket.block for bucket in buckets.values())
        self.steps = self.memory_length = 0

    def step(self, samples: np.ndarray) -> None:
        """Encode the next 0.5 s. Shorter `samples` are zero-padded to a full step."""
        assert self.steps < MAX_STEPS, "the stream has reached MAX_STEPS and must be flushed"
        self._encode(np.pad(samples, (0, STEP_SAMPLES - len(samples))), self.steps + 1)
        self.steps += 1

    def flush(self) -> None:
        """Encode the frames that still await right context. `step` must not be called again."""
        self._encode(np.zeros(STEP_SAMPLES, np.float32), self.steps)

    def append_cross_kv(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Append `keys` and `values` [layers, heads, frames, size] to the cross-attention cache."""
        end = self.memory_length + keys.shape[2]
        self.caches.ensure_capacity(end, 1)
        self._write_cache("cross", self.memory_length, keys, values)
        self.memory_length = end

    def score(self, tokens: Sequence[int], position: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Run up to `max_block_size` `tokens` at `position`, and cache their keys and values.

        Return each token's logits and, in the fast contract, its [heads, frames] attention.
        """
        count = len(tokens)
        assert position + count <= MAX_TOKENS
        self.caches.ensure_capacity(self.memory_length, position + count)
        name, bucket = next(
            (name, bucket)
            for name, bucket in self.buckets.items()
            if bucket.block >= count and (bucket.frames, bucket.capacity) == self.caches.size
        )
        block = [*tokens, *[tokens[-1]] * (bucket.block - count)]
        scalars = {"token": [block], "position": [position], "memory_length": [self.memory_length]}
        feed = self.caches.feed | {key: np.array(value, np.int32) for key, value in scalars.items()}
        result = self.get_engine(name).run(feed)
        self._write_cache("self", position, *(result[f"{p}_new"][:, 0, :, :count] for p in "kv"))
        if (attention := result.get("cross_attentions")) is not None:
            attention = attention.reshape(-1, *attention.shape[2:])
            attention = attention[:, :count, : self.memory_length].swapaxes(0, 1)
        return result["logits"][:count], attention

    def _write_cache(self, cache: str, start: int, *tensors: np.ndarray) -> None:
        for array, new in zip(self.caches.read(cache), tensors, strict=True):
            array[:, :, start : start + new.shape[2]] = new

    def _encode(self, samples: np.ndarray, step_count: int) -> None:
        position = STEP_FRAMES * self.steps - self.contract.lookahead
        length = STEP_FRAMES * step_count
        scalars = {
            "position": np.array([position], np.int32),
            "length": np.array([length], np.int32),
        }
        result = self.get_engine(ENCODER).run({"audio": samples[None], **self.states, **scalars})
        self.states = {name: result[f"{name}_out"] for name in self.states}
        start, end = max(position, 0), min(position + STEP_FRAMES, length)
        frames = slice(start - position, end - position)
        self.append_cross_kv(*(result[f"{part}_cross"][:, 0, :, frames] for part in "kv"))


def split_into_steps(samples: np.ndarray) -> Iterator[np.ndarray]:
    return (samples[start : start + STEP_SAMPLES] for start in range(0, len(samples), STEP_SAMPLES))
