"""Full-size streaming models with seeded random weights, for use without a checkpoint."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from .variants import ENGLISH_VOCAB_SIZE, Variant

SEED = 1
_NON_ENGLISH_VOCAB_SIZE = 12288


class StandInDimensions(NamedTuple):
    encoder_hidden_size: int
    decoder_hidden_size: int
    num_layers: int
    num_heads: int
    head_dim: int
    rotary_factor: float


SIZES = {
    "tiny": StandInDimensions(320, 320, 6, 8, 40, 0.8),
    "small": StandInDimensions(620, 512, 10, 8, 64, 0.5),
    "medium": StandInDimensions(768, 640, 14, 10, 64, 0.5),
}


def build_stand_in_config(variant: Variant) -> Any:
    is_english = variant.language == "en"
    vocab_size = ENGLISH_VOCAB_SIZE if is_english else _NON_ENGLISH_VOCAB_SIZE
    return build_model_config(SIZES[variant.size], vocab_size, not is_english)


def build_model_config(sizes: StandInDimensions, vocab_size: int, is_non_english: bool) -> Any:
    """With `is_non_english` (non-English), tie lm_head and add 1 to both sides of each window."""
    from transformers import MoonshineStreamingConfig

    def build_stack_config(hidden_size: int) -> dict[str, int]:
        return {
            "hidden_size": hidden_size,
            "intermediate_size": 4 * hidden_size,
            "num_hidden_layers": sizes.num_layers,
            "num_attention_heads": sizes.num_heads,
            "num_key_value_heads": sizes.num_heads,
            "head_dim": sizes.head_dim,
        }

    right_contexts = [0 if 2 <= i < sizes.num_layers - 2 else 4 for i in range(sizes.num_layers)]
    windows = [[16 + is_non_english, right + is_non_english] for right in right_contexts]
    rope_parameters = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": sizes.rotary_factor,
    }
    return MoonshineStreamingConfig.from_dict(
        build_stack_config(sizes.decoder_hidden_size)
        | {
            "vocab_size": vocab_size,
            "tie_word_embeddings": is_non_english,
            "rope_parameters": rope_parameters,
            "max_position_embeddings": 4096,
            "decoder_start_token_id": 1,
            "encoder_config": build_stack_config(sizes.encoder_hidden_size)
            | {"sliding_windows": windows},
        }
    )


def build_stand_in_weights(config: Any) -> dict[str, Any]:
    """Randomize norm scales and biases too: their defaults, 1 and 0, would hide export bugs."""
    import torch
    from transformers import MoonshineStreamingForConditionalGeneration

    with torch.device("meta"):
        meta_tensors = MoonshineStreamingForConditionalGeneration(config).state_dict()
    weights = {}
    for name, tensor in meta_tensors.items():
        rng = np.random.default_rng([SEED, zlib.crc32(name.encode())])
        mean, std = _get_mean_and_std(name, tuple(tensor.shape))
        # Uniform sampling needs no logarithm, so it is bitwise identical on every machine.
        centered = rng.random(tuple(tensor.shape), np.float32) - np.float32(0.5)
        values = centered * np.float32(std * 12**0.5)
        weights[name] = torch.from_numpy(np.asarray(values + np.float32(mean)))
    weights["proj_out.weight"] = weights["model.decoder.embed_tokens.weight"]
    return weights


def _get_mean_and_std(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    if len(shape) < 2:
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return mean, 0.02 if name.endswith("bias") else 0.2
    # With a large embedding, the tied lm_head would repeat the input token for any audio.
    if "embed_tokens" in name or "pos_emb" in name:
        return 0.0, 0.1
    gains = {
        "encoder_attn.q_proj": 1.5,
        "self_attn.o_proj": 0.3,
        "embedder": 1.8,
        "encoder.layers": 0.7,
    }
    gain = next((gain for part, gain in gains.items() if part in name), 1.0)
    return 0.0, gain / float(np.prod(shape[1:])) ** 0.5
