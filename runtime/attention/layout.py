"""The file and tensor names of an attention bundle, which its clients bind to."""

from dataclasses import dataclass

from ..files import TOKENIZER_FILE

ENCODER_FILE = "encoder_model.ort"
ATTENTION_DECODER_FILE = "decoder_with_attention.ort"
PLAIN_DECODER_FILE = "decoder_model_merged.ort"
TOKENS_FILE = "tokens.txt"
SCRIPT_FILE = "moonshine_timestamps.py"

CACHE_PARTS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
BRANCH_INPUT = "use_cache_branch"
# An optional input of the fast decoder, for batching clips of different lengths.
FRAME_COUNTS_INPUT = "frame_counts"
ATTENTION_PREFIX = "cross_attentions"
# The prefix of the per-layer attention outputs if a client reserves ATTENTION_PREFIX.
LAYER_ATTENTION_PREFIX = "layer_attention"
MIN_SAMPLES = 895
SAMPLES_PER_FRAME = 384


@dataclass(frozen=True)
class Layout:
    """An export's file names. This runtime loads `decoders[0]` and `token_files[0]`."""

    encoder: str
    decoders: tuple[str, ...]
    token_files: tuple[str, ...]
    # Any other files that its client loads.
    settings: tuple[str, ...] = ()

    @property
    def graphs(self) -> list[str]:
        return [self.encoder, *self.decoders]

    @property
    def required_files(self) -> list[str]:
        return [self.encoder, self.decoders[0], self.token_files[0]]

    @property
    def files(self) -> list[str]:
        return [*self.graphs, *self.token_files, *self.settings]


BUNDLE = Layout(
    ENCODER_FILE, (ATTENTION_DECODER_FILE, PLAIN_DECODER_FILE), (TOKENS_FILE, TOKENIZER_FILE)
)


def get_cache_names(prefix: str, num_layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(num_layers) for part in CACHE_PARTS]


def get_attention_names(num_layers: int, prefix: str = ATTENTION_PREFIX) -> list[str]:
    return [f"{prefix}.{layer}" for layer in range(num_layers)]
