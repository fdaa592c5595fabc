"""The targets of an export: one record for each set of files that a runtime or client loads."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .attention.layout import BUNDLE, ENCODER_FILE, PLAIN_DECODER_FILE, TOKENS_FILE, Layout
from .files import CONFIG_FILE, TOKENIZER_FILE
from .streaming.sdk_contract import SDK_FILES

TOKENIZER_JSON = "tokenizer.json"
# "cached" keeps the cross-attention KV cache between calls, and "plain" is the same without
# attention outputs. "cacheless" needs far less memory. "batching" acts as "cached" unless the
# frame_counts input is fed.
DecoderForm = Literal["plain", "cached", "cacheless", "batching"]


class DecoderSpec(NamedTuple):
    """`is_tiled` weights are faster if the client disables prepacking, as Moonshine's SDK does."""

    form: DecoderForm
    is_tiled: bool = False


@dataclass(frozen=True)
class Target:
    """`profile`, `contract` and `client` are the options that select it."""

    # The key of its builder and checks in export/registry.py.
    pipeline: Literal["exact", "fused", "steps", "sdk"]
    # The template of its model card section, in catalog/templates/.
    template: str
    profile: str | None = None
    contract: str | None = None
    client: str | None = None
    # The files of Base or Tiny, and how each of the layout's decoders is built.
    layout: Layout = BUNDLE
    decoders: tuple[DecoderSpec, ...] = ()
    # How the client binds the decoder's tensors. "sdk" is by name, with built-in dimensions.
    binding: Literal["name", "position", "sdk"] = "name"
    # Whether it must load in the reduced ONNX Runtime of Moonshine's Android, iOS and WASM SDKs.
    needs_reduced_build: bool = False
    # The packages of the client libraries that validation runs it in.
    drivers: tuple[str, ...] = ()
    sample_file: str | None = None

    @property
    def job(self) -> Literal["attention", "streaming"]:
        return "attention" if self.profile else "streaming"

    @property
    def has_sdk_map(self) -> bool:
        """Whether the decoder outputs pooled alignment-head attention for the SDK's aligner."""
        return self.binding == "sdk"

    @property
    def owns_config(self) -> bool:
        """Whether config.json is the client's, so that the catalog holds our runtime config."""
        return CONFIG_FILE in self.layout.settings

    @property
    def app_files(self) -> tuple[str, ...]:
        """The files that an app ships, or () if they depend on the format."""
        if self.job == "streaming":
            return tuple(SDK_FILES) if self.client else ()
        return tuple(self.layout.files if self.client else self.layout.required_files)


_SDK_DRIVERS = ("moonshine-voice", "@moonshine-ai/moonshine-wasm")
_TRANSFORMERS_JS_LAYOUT = Layout(
    "onnx/encoder_model_quantized.onnx",
    ("onnx/decoder_model_merged_quantized.onnx",),
    (TOKENIZER_JSON,),
    (CONFIG_FILE, "generation_config.json", "preprocessor_config.json", "tokenizer_config.json"),
)
TARGETS = [
    Target("exact", "bundle", profile="exact", sample_file="test.wav"),
    Target(
        "fused",
        "bundle",
        profile="fast",
        decoders=(DecoderSpec("batching"), DecoderSpec("plain", is_tiled=True)),
        needs_reduced_build=True,
        sample_file="test.wav",
    ),
    Target(
        "fused",
        "moonshine",
        profile="fast",
        client="moonshine",
        layout=Layout(ENCODER_FILE, (PLAIN_DECODER_FILE,), (TOKENIZER_FILE,)),
        decoders=(DecoderSpec("cached", is_tiled=True),),
        binding="sdk",
        needs_reduced_build=True,
        drivers=_SDK_DRIVERS,
    ),
    Target(
        "fused",
        "sherpa-onnx",
        profile="fast",
        client="sherpa-onnx",
        layout=Layout(ENCODER_FILE, (PLAIN_DECODER_FILE,), (TOKENS_FILE,)),
        # It runs on phones, where the KV cache's memory is worth a few percent of speed.
        decoders=(DecoderSpec("cacheless"),),
        binding="position",
        drivers=("sherpa-onnx",),
        sample_file="test_wavs/0.wav",
    ),
    Target(
        "fused",
        "transformers-js",
        profile="fast",
        client="transformers-js",
        layout=_TRANSFORMERS_JS_LAYOUT,
        decoders=(DecoderSpec("cached"),),
        drivers=("@huggingface/transformers",),
    ),
    Target(
        "fused",
        "onnx",
        profile="fast",
        client="onnx",
        layout=Layout("encoder_model.onnx", ("decoder_model_merged.onnx",), (TOKENIZER_JSON,)),
        decoders=(DecoderSpec("cached"),),
        # useful-moonshine-onnx reads the outputs by index.
        binding="position",
        drivers=("useful-moonshine-onnx",),
    ),
    Target("steps", "anira", contract="anira"),
    Target("steps", "streaming", contract="fast"),
    Target(
        "sdk",
        "moonshine-streaming",
        contract="fast",
        client="moonshine",
        binding="sdk",
        needs_reduced_build=True,
        drivers=_SDK_DRIVERS,
    ),
]


def find_target(
    profile: str | None = None, contract: str | None = None, client: str | None = None
) -> Target | None:
    key = (profile, contract, client)
    return next((t for t in TARGETS if (t.profile, t.contract, t.client) == key), None)


def list_clients(job: str = "attention") -> list[str]:
    return [target.client for target in TARGETS if target.client and target.job == job]


def get_sdk_size(num_layers: int) -> str:
    """Return the size name for clients that hard-code the dimensions of Base and Tiny."""
    return "tiny" if num_layers == 6 else "base"
