"""Writing any Base or Tiny source as a checkpoint directory that transformers loads."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from ..catalog.card import build_license_fields, escape_markdown, format_metadata, render_license
from ..catalog.identity import Identity, resolve_identity, write_license_files
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.errors import MoonshineError, name_write_errors
from ..runtime.files import AnyPath
from ..runtime.text.tokens import BOS_ID, EOS_ID
from ..upstream.attention_source import AttentionSource, load_model, open_source
from ..upstream.metadata import CARD_FILE, RECOVERED_KEY, RECOVERED_SENTENCE, compute_weight_digests
from ..upstream.variants import find_variant
from ..upstream.weights import is_lm_head_tied
from ..validate.attention.reference import trace_pytorch, verify_float_graphs
from ..validate.clips import load_bundled_clips
from .finishing import ExportOptions

log = logging.getLogger(__name__)

_CHANGES = ("The weights were written in float32, in the layout of the transformers library.",)
# transformers would stop at 20 tokens. This is enough for 30 s at the usual rates.
_MAX_LENGTH = 448


def recover_model(
    variant: str, folder: AnyPath, options: ExportOptions | None = None
) -> float | None:
    """Write `folder`, and return its normalized max error against any source float graphs."""
    options = options or ExportOptions()
    overrides = options.build_overrides()
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise MoonshineError(f"{folder} exists and is not empty. Choose a new directory.")
    resolved = find_variant("attention", variant, any_language=bool(options.checkpoint))
    source = open_source(resolved, options.checkpoint)
    identity = resolve_identity(resolved, source.provenance, source.snapshots, overrides)
    tokenizer = source.tokenizer.to_json()
    model = load_model(source)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as temp_directory,
        name_write_errors(folder),
    ):
        staged = Path(temp_directory, folder.name)
        _save_model(model, len(source.pieces), staged)
        _save_processor(tokenizer, staged)
        write_license_files(staged, identity, _CHANGES)
        (staged / CARD_FILE).write_bytes(_render_card(identity, source, staged).encode())
        log.info("Loading the checkpoint in transformers, and comparing it with the source")
        loaded = type(model).from_pretrained(staged, attn_implementation="eager")
        samples = load_bundled_clips(identity.variant.language)[0].samples
        error = verify_float_graphs(source, trace_pytorch(loaded, samples, len(source.pieces)))
        staged.replace(folder)
    return error


def _save_model(model: Any, piece_count: int, directory: Path) -> None:
    from transformers import GenerationConfig

    embedding = model.get_input_embeddings().weight
    model.config.tie_word_embeddings = is_lm_head_tied(model.state_dict())
    if model.config.tie_word_embeddings:
        model.proj_out.weight = embedding
    model.config.pad_token_id = EOS_ID
    model.generation_config = GenerationConfig(
        bos_token_id=BOS_ID,
        decoder_start_token_id=BOS_ID,
        eos_token_id=EOS_ID,
        pad_token_id=EOS_ID,
        max_length=_MAX_LENGTH,
        suppress_tokens=list(range(piece_count, model.config.vocab_size)) or None,
    )
    model.save_pretrained(directory)


def _save_processor(tokenizer: dict[str, Any], directory: Path) -> None:
    """Moonshine's checkpoints use Wav2Vec2's feature extractor, with normalization disabled."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast, Wav2Vec2FeatureExtractor

    backend = Tokenizer.from_str(json.dumps(tokenizer))
    bos, eos = map(backend.id_to_token, (BOS_ID, EOS_ID))
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos
    ).save_pretrained(directory)
    Wav2Vec2FeatureExtractor(
        sampling_rate=SAMPLE_RATE, do_normalize=False, return_attention_mask=True
    ).save_pretrained(directory)


def _render_card(identity: Identity, source: AttentionSource, directory: Path) -> str:
    """Render the card, whose metadata an export trusts while the weight digests match."""
    variant = identity.variant
    fine_tune = identity.fine_tune
    base_model = (fine_tune and fine_tune.base_model) or source.provenance.repo
    generated = build_license_fields([(variant.license, fine_tune)])
    generated |= {"language": list(variant.languages)}
    fields = generated | {
        "base_model": base_model,
        "library_name": "transformers",
        "pipeline_tag": "automatic-speech-recognition",
        RECOVERED_KEY: generated | {"weights": compute_weight_digests(directory)},
    }
    origin = escape_markdown(source.provenance.repo or "a local checkpoint")
    parts = [
        f"---\n{format_metadata(fields)}\n---",
        f"# A Moonshine model for {escape_markdown(', '.join(variant.languages))}",
        f"{RECOVERED_SENTENCE}, from {origin}.",
        "## Licence",
        render_license(variant.license, fine_tune, identity.license_files),
    ]
    return "\n\n".join(parts) + "\n"
