"""Load weights into transformers' models, without unpickling or running a checkpoint's code."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from ..graph.onnx_file import reject_lfs_pointer
from ..runtime.errors import MoonshineError, get_first_line
from ..runtime.files import read_json
from ..runtime.text.tokens import BOS_ID, EOS_ID

CHECKPOINT_PATTERNS = ("config.json", "model*.safetensors", "tokenizer.json")
_EMBEDDING = "model.decoder.embed_tokens.weight"
_LM_HEAD = "proj_out.weight"
# torch.compile adds the first to any module's name, and DistributedDataParallel the second.
_WRAPPER_PREFIXES = re.compile(r"\b_orig_mod\.|^(_orig_mod\.)?module\.")
_PEFT_NAME = re.compile(r"\bbase_model\.model\.|\.base_layer\.|\.lora_")


class WeightsError(MoonshineError):
    """The weights do not match the model's architecture."""


def find_weight_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("model*.safetensors"))


def read_config(directory: Path, label: str, config_class: Any) -> Any:
    path = directory / "config.json"
    if not path.is_file():
        raise MoonshineError(f"{label} has no config.json. Pass the output of save_pretrained.")
    fields = read_json(path)
    if (model_type := fields.get("model_type")) != config_class.model_type:
        commands = {"moonshine": "attention", "moonshine_streaming": "streaming"}
        is_known = model_type in list(commands)
        hint = f"Use the `{commands[model_type]}` command" if is_known else "Pass a Moonshine model"
        raise MoonshineError(
            f"{label} has model_type {model_type!r}, expected {config_class.model_type!r}. {hint}."
        )
    if fields.get("decoder_start_token_id") is None:
        fields["decoder_start_token_id"] = BOS_ID
    try:
        return config_class.from_dict(fields)
    except Exception as error:  # config validation raises many exception types
        cause = " ".join(str(error).split())[:300]
        raise MoonshineError(
            f"{path} is not a valid configuration ({cause}). Correct it."
        ) from error


def require_settings(config: Any, label: str, **expected: Any) -> None:
    """Reject a `config` that differs from `expected`: the export would be silently wrong."""
    for name, value in expected.items():
        actual = getattr(config, name, None)
        if name == "rope_type":
            actual = config.rope_parameters.get(name)
        if actual not in (value, [value]):
            raise MoonshineError(
                f"{label} has {name} = {actual!r}, and only {value!r} can be exported. "
                "Use a model with Moonshine's setting."
            )


def require_decoder_settings(config: Any, label: str) -> None:
    require_settings(
        config,
        label,
        hidden_act="silu",
        rope_type="default",
        num_key_value_heads=config.num_attention_heads,
        decoder_start_token_id=BOS_ID,
        eos_token_id=EOS_ID,
    )


def read_weights(files: list[Path]) -> dict[str, torch.Tensor]:
    """Return the tensors in `files` by name, with training wrappers' prefixes removed."""
    weights = {}
    for file in files:
        reject_lfs_pointer(file)
        try:
            weights |= load_file(file)
        except SafetensorError as error:
            raise MoonshineError(
                f"{file} is corrupt ({get_first_line(error)}). Download or save it again."
            ) from error
    return {_WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in weights.items()}


def reject_unmerged_adapter(directory: Path, label: str) -> None:
    """A PEFT model's state_dict lacks the adapter's scale, so it cannot be merged here."""
    for file in find_weight_files(directory):
        # `read_weights` reports a corrupt file.
        with contextlib.suppress(SafetensorError), safe_open(file, "pt") as reader:
            if name := next(filter(_PEFT_NAME.search, reader.keys()), None):
                raise MoonshineError(
                    f"{file.name} of {label} contains an unmerged PEFT model ({name}). Call "
                    "save_pretrained on the PEFT model, or on the result of merge_and_unload, "
                    "and pass that directory."
                )


def build_model(model_class: Any, config: Any, weights: Mapping[str, Any], label: str) -> Any:
    """Return the float32 model. `weights` must match its parameter names and shapes exactly."""
    weights = {
        name: value.float() if isinstance(value, torch.Tensor) else torch.tensor(value).float()
        for name, value in weights.items()
    }
    shared = weights.get(_EMBEDDING, weights.get(_LM_HEAD))
    if config.tie_word_embeddings and shared is not None:
        weights = {_EMBEDDING: shared, _LM_HEAD: shared} | weights
    config._attn_implementation = "eager"
    try:
        with torch.device("meta"):
            model = model_class(config)
    except Exception as error:  # an invalid dimension raises wherever it is first used
        raise WeightsError(
            f"The configuration of {label} is invalid ({get_first_line(error)}). Correct it."
        ) from error

    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights or name not in shapes:
            problem = "is missing" if name in shapes else "is unexpected"
        elif weights[name].shape != shapes[name]:
            problem = f"has shape {list(weights[name].shape)}, expected {list(shapes[name])}"
        elif not weights[name].sum().isfinite():
            problem = "contains NaN or infinite values"
        else:
            continue
        raise WeightsError(f"In {label}, {name} {problem}. Use a complete Moonshine checkpoint.")
    model.load_state_dict(weights, assign=True)
    for module in list(model.modules()):
        # Rotary frequencies are computed, not stored, so they are still on the meta device.
        if hasattr(module, "rotary_emb"):
            module.rotary_emb = type(module.rotary_emb)(config)
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class ModelDimensions:
    hidden_size: int
    vocab_size: int
    encoder_layers: int
    encoder_heads: int
    num_layers: int
    num_heads: int
    rotary_factor: float
    rope_theta: float

    @classmethod
    def from_config(cls, config: Any) -> ModelDimensions:
        """Read transformers' MoonshineConfig."""
        return cls(
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            encoder_layers=config.encoder_num_hidden_layers,
            encoder_heads=config.encoder_num_attention_heads,
            num_layers=config.decoder_num_hidden_layers,
            num_heads=config.decoder_num_attention_heads,
            rotary_factor=config.rope_parameters.get("partial_rotary_factor", 1.0),
            rope_theta=config.rope_parameters["rope_theta"],
        )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    def compute_frequencies(self, num_heads: int) -> np.ndarray:
        """Return the RoPE frequencies of an attention layer with `num_heads` heads."""
        head_dim = self.hidden_size // num_heads
        return compute_rope_frequencies(head_dim, self.rotary_factor, self.rope_theta)


def compute_rope_frequencies(head_dim: int, factor: float, base: float) -> np.ndarray:
    """Return the angle per position of each rotated pair."""
    rotary_dim = int(head_dim * factor)
    return (base ** -(np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)


def is_lm_head_tied(weights: Mapping[str, Any]) -> bool:
    """Compare the values, since a config's `tie_word_embeddings` can be wrong."""
    return np.array_equal(weights[_EMBEDDING], weights[_LM_HEAD])
