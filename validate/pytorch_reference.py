"""transformers' Moonshine, of either architecture. It shares no code with the exported graphs."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..runtime.streaming.contract import STEP_SAMPLES
from ..runtime.text.tokens import BOS_ID, EOS_ID

EARLY_LAYERS = 2


@dataclass(frozen=True)
class DecoderOutput:
    """Keys, values and attention are [layers, heads, tokens, ...]."""

    logits: np.ndarray
    cross_attentions: np.ndarray
    cache: Any

    @cached_property
    def self_kv(self) -> tuple[np.ndarray, np.ndarray]:
        return _stack_layers(self.cache.self_attention_cache)

    @cached_property
    def cross_kv(self) -> tuple[np.ndarray, np.ndarray]:
        return _stack_layers(self.cache.cross_attention_cache)


class PyTorchReference:
    """The reference outputs for one segment, zero-padded to whole steps for a streaming model.

    `encoded`, if passed, replaces the encoder's output.
    """

    def __init__(
        self, model: Any, samples: np.ndarray, encoded: torch.Tensor | None = None
    ) -> None:
        self.model = model
        self.samples = samples
        self.steps = -(-len(samples) // STEP_SAMPLES)
        # A streaming frontend's tensors, as [time, channels].
        self.frontend: dict[str, np.ndarray] = {}
        self.encoded = self._encode() if encoded is None else encoded
        self._transcripts: dict[int, list[int]] = {}

    @torch.no_grad()
    def _encode(self) -> torch.Tensor:
        encoder = self.model.model.encoder
        if not is_streaming_model(self.model):
            return encoder(torch.tensor(self.samples)[None]).last_hidden_state

        def capture_input(name: str) -> Any:
            return getattr(encoder.embedder, name).register_forward_pre_hook(
                lambda _, inputs: self.frontend.update({name: inputs[0][0].T.numpy().copy()})
            )

        def capture_features(_module: Any, _inputs: Any, outputs: Any) -> None:
            self.frontend["features"] = outputs[0][0].numpy().copy()

        audio = torch.tensor(np.pad(self.samples, (0, -len(self.samples) % STEP_SAMPLES)))[None]
        features_hook = encoder.embedder.register_forward_hook(capture_features)
        with features_hook, capture_input("conv1"), capture_input("conv2"):
            # Without a mask, the encoder ignores its sliding windows and uses full attention.
            return encoder(audio, attention_mask=torch.ones_like(audio).long()).last_hidden_state

    @cached_property
    def cross_kv(self) -> tuple[np.ndarray, np.ndarray]:
        return self.score([BOS_ID]).cross_kv

    @torch.no_grad()
    def score(
        self, tokens: list[int], frames: int | None = None, cache: Any = None
    ) -> DecoderOutput:
        """Teacher-force `tokens` after those in `cache`, over the first `frames` of the memory."""
        result = self.model.model.decoder(
            input_ids=torch.tensor([tokens]),
            # The streaming decoder adds its position embeddings into this tensor, in place.
            encoder_hidden_states=self.encoded[:, :frames].clone(),
            cache=cache,
            use_cache=True,
            output_attentions=True,
        )
        logits = self.model.proj_out(result.last_hidden_state)[0].numpy()
        return DecoderOutput(logits, torch.cat(result.cross_attentions).numpy(), result.cache)

    def decode_greedy(self, max_new_tokens: int, vocab_size: int) -> list[int]:
        """Return the segment's text tokens. Only the run with a KV cache is a valid reference."""
        if max_new_tokens not in self._transcripts:
            tokens, cache = [BOS_ID], None
            while len(tokens) <= max_new_tokens and tokens[-1] != EOS_ID:
                output = self.score(tokens[-1:], cache=cache)
                tokens.append(int(output.logits[-1, :vocab_size].argmax()))
                cache = output.cache
            self._transcripts[max_new_tokens] = [token for token in tokens[1:] if token != EOS_ID]
        return self._transcripts[max_new_tokens]

    def compute_early_values(self, blocks: np.ndarray) -> np.ndarray:
        """Return the first EARLY_LAYERS' V cache for token `blocks`: [tokens, layers, channels]."""
        decoder = copy.copy(self.model.model.decoder)
        decoder._modules = decoder._modules | {"layers": decoder.layers[:EARLY_LAYERS]}
        memory = self.encoded.repeat(len(blocks), 1, 1)
        cache = decoder(
            input_ids=torch.tensor(blocks), encoder_hidden_states=memory, use_cache=True
        ).cache.self_attention_cache
        values = torch.stack([layer.values for layer in cache.layers[:EARLY_LAYERS]])
        return values.permute(1, 3, 0, 2, 4).reshape(blocks.size, len(values), -1).numpy()


def is_streaming_model(model: Any) -> bool:
    return hasattr(model.config, "encoder_config")


def _stack_layers(cache: Any) -> tuple[np.ndarray, np.ndarray]:
    keys, values = ([getattr(layer, part) for layer in cache.layers] for part in ("keys", "values"))
    return torch.cat(keys).numpy(), torch.cat(values).numpy()
