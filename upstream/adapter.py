"""Resolve the base model of a PEFT adapter, such as a LoRA, and merge the adapter into it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..runtime.errors import MoonshineError, get_first_line
from ..runtime.files import read_json
from ..runtime.text.tokens import BOS_ID
from .download import Snapshot, parse_repository
from .provenance import Provenance
from .tokenizer import SourceTokenizer, read_tokenizer
from .variants import Variant, find_published_variant
from .weights import find_weight_files, read_weights

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_PATTERNS = (_CONFIG_FILE, _WEIGHTS_FILE)
_BASE_KEY = "base_model_name_or_path"
_MERGE_HINT = "Merge it with peft's merge_and_unload, and pass the output of save_pretrained."
_LOGITS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Adapter:
    snapshot: Snapshot

    @classmethod
    def find(cls, snapshot: Snapshot) -> Adapter | None:
        if not (snapshot.directory / _CONFIG_FILE).is_file():
            return None
        if find_weight_files(snapshot.directory):
            raise MoonshineError(
                f"{snapshot.label} contains both a full model and an adapter, which may already "
                "be merged into it. Pass a directory with only the one to export."
            )
        if not (snapshot.directory / _WEIGHTS_FILE).is_file():
            raise MoonshineError(
                f"{snapshot.label} has no {_WEIGHTS_FILE}, and pickled weights could run code. "
                "Save the adapter again with safe_serialization=True."
            )
        return cls(snapshot)

    @property
    def files(self) -> list[Path]:
        return [self.snapshot.directory / name for name in ADAPTER_PATTERNS]

    @property
    def _tokenizer_file(self) -> Path:
        """For a named adapter, trainers save the tokenizer in the parent directory."""
        path = self.snapshot.directory / "tokenizer.json"
        parent = self.snapshot.parent_directory
        return parent / path.name if parent and not path.is_file() else path

    def find_base(self, variant: Variant) -> tuple[Variant, str | None]:
        """Return the base's variant and checkpoint, which is None for the variant's own source."""
        config = read_json(self.files[0])
        name = str(config.get(_BASE_KEY) or "").strip()
        # A relative path starts at the trainer's working directory, which may be near its output.
        output_directory = self.snapshot.parent_directory or self.snapshot.directory
        for root in (Path(), output_directory, output_directory.absolute().parent):
            directory = root / Path(name).expanduser()
            if name.strip("./") and directory.is_dir() and not (directory / _CONFIG_FILE).exists():
                return variant, str(directory)
        if published := find_published_variant(name):
            if published.job != variant.job:
                raise MoonshineError(
                    f"{self.snapshot.label} adapts {name}. Use the `{published.job}` command."
                )
            return published, None
        if not parse_repository(name):
            raise MoonshineError(
                f"{self.snapshot.label} adapts {name or 'an unspecified model'}, which is not a "
                f'full model on this machine. Set "{_BASE_KEY}" in its {_CONFIG_FILE} to the base '
                "model's directory or OWNER/NAME."
            )
        return variant, f"{name}@{config['revision']}" if config.get("revision") else name

    def resolve_tokenizer(
        self, base_tokenizer: SourceTokenizer, base: Provenance
    ) -> tuple[SourceTokenizer, Provenance]:
        """Return the merged model's tokenizer and provenance, given those of the base."""
        provenance = self.snapshot.build_provenance(self.files)
        provenance = replace(provenance, base=replace(base, tokenizer=None))
        path = self._tokenizer_file
        if path.is_file():
            origin = replace(self.snapshot, directory=path.parent).build_provenance([path])
            return read_tokenizer(path), replace(provenance, tokenizer=origin)
        return base_tokenizer, replace(provenance, tokenizer=base.tokenizer)

    def merge_into(self, model: Any) -> Any:
        """Merge the adapter into `model`, and verify that merging preserves the logits."""
        weights = read_weights(self.files[1:])
        base_vocab_size = model.config.vocab_size
        try:
            peft_model = self._attach_to(model, weights)
            # peft modifies `model` in place, whichever submodule the adapter was created on.
            expected = _compute_probe_logits(model)
            _untie_lm_head(model)
            peft_model.merge_and_unload(safe_merge=True)
        except MoonshineError:
            raise
        except Exception as error:  # peft raises many exception types
            raise MoonshineError(
                f"peft cannot merge {self.snapshot.label} into its base ({get_first_line(error)}). "
                f'Check "{_BASE_KEY}" in its {_CONFIG_FILE}.'
            ) from error
        max_error = (_compute_probe_logits(model) - expected).abs().max()
        if not max_error <= _LOGITS_TOLERANCE * expected.abs().max():
            raise MoonshineError(f"Merging {self.snapshot.label} changes its logits. {_MERGE_HINT}")
        if model.config.vocab_size > base_vocab_size and not self._tokenizer_file.is_file():
            raise MoonshineError(
                f"{self.snapshot.label} adds tokens, but has no tokenizer.json that defines them. "
                "Save the tokenizer in its directory."
            )
        embedding = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = torch.equal(embedding, model.proj_out.weight)
        return model.eval().requires_grad_(False)

    def _attach_to(self, model: Any, weights: dict[str, torch.Tensor]) -> Any:
        import peft

        config = peft.PeftConfig.from_pretrained(str(self.snapshot.directory))
        # An adapter that adds tokens includes the resized embeddings.
        embeddings = (w for name, w in weights.items() if "embed_tokens" in name and w.ndim == 2)
        vocab_size = max(map(len, embeddings), default=0)
        if vocab_size > model.config.vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        # The task-specific PeftModel subclasses would pass text inputs to the model.
        peft_model = peft.PeftModel(_find_adapted_module(model, config, weights), config)
        # peft only warns about missing or unexpected weights.
        expected = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
        mismatched = sorted(expected.keys() - weights.keys())
        if not mismatched:
            unexpected = peft.set_peft_model_state_dict(peft_model, weights).unexpected_keys
            # A fully fine-tuned layer can be saved a second time, under its wrapper's name.
            mismatched = [name for name in unexpected if ".modules_to_save." not in name]
        if mismatched:
            raise MoonshineError(
                f"{self.snapshot.label} does not match its base: only one of them has "
                f'{mismatched[0]}. Check "{_BASE_KEY}" in its {_CONFIG_FILE}.'
            )
        return peft_model.eval()


def _find_adapted_module(model: Any, config: Any, weights: dict[str, torch.Tensor]) -> Any:
    """Return the module passed to get_peft_model: `model`, its backbone, encoder or decoder."""
    backbone = model.model
    class_name = (config.auto_mapping or {}).get("base_model_class")
    modules = (model, backbone, backbone.encoder, backbone.decoder)
    if module := next((m for m in modules if type(m).__name__ == class_name), None):
        return module
    # With a task type, peft records no class.
    prefixes = ("base_model.model.encoder.", "base_model.model.decoder.")
    return backbone if any(name.startswith(prefixes) for name in weights) else model


def _untie_lm_head(model: Any) -> None:
    """Clone the lm_head weight, so that merging updates it and the embedding independently."""
    for module in model.proj_out.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(module.weight.detach().clone())


def _compute_probe_logits(model: Any) -> torch.Tensor:
    """Return the logits for 0.5 s of seeded noise and 8 evenly spaced token ids."""
    audio = torch.rand((1, 8000), generator=torch.Generator().manual_seed(0)) - 0.5
    tokens = torch.linspace(BOS_ID, model.config.vocab_size - 1, 8).long()[None]
    with torch.no_grad():
        mask = torch.ones_like(audio).long()
        return model(input_values=audio, attention_mask=mask, decoder_input_ids=tokens).logits
