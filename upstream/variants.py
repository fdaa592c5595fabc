"""Every model that can be exported by name, and where it comes from."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ..runtime.errors import UsageError
from ..runtime.text.tokens import get_default_token_rate, get_streaming_token_rate

Job = Literal["attention", "streaming"]
MIT = "MIT"
COMMUNITY = "Moonshine AI Community License"
# Moonshine AI was called Useful Sensors, and most cards still name it so.
_PUBLISHED_NAME = re.compile(
    r"(?:moonshine-ai|usefulsensors|onnx-community)/moonshine(?P<streaming>-streaming)?"
    r"(?:-(?P<size>tiny|base|small|medium))?(?:-(?P<language>[a-z]{2}))?(?:-onnx)?"
)

ENGLISH_VOCAB_SIZE = 32768
_PYTORCH_REVISIONS = {
    "tiny-ar": "99e7fee",
    "base-ar": "264cc18",
    "tiny-ja": "02ca41b",
    "base-ja": "f9d4e6a",
    "tiny-ko": "80995f0",
    "base-ko": "fff6035",
    "tiny-uk": "8cf70f4",
    "base-uk": "a52b2e9",
    "tiny-vi": "d4d20da",
    "base-vi": "0ee9ce9",
    "tiny-zh": "3306270",
    "base-zh": "1df4f95",
}
_STREAMING_REVISIONS = {
    "tiny-en": "f8e9dfd8c562c257c151a907b7b7f2fe8ff8511a",
    "small-en": "2c036506f23a09c18df5a50057599ba6d9280999",
    "medium-en": "57b843633a8c183cadf6699ffa761377a933a866",
    "tiny-de": "928bfb925992902b7e187fda7921d72114142e1f",
    "small-de": "56473ba32b22b484fdfc7eb03d34c393ff494197",
    "tiny-es": "215dc49e20d2efcfc438cd788b02920639bd85a0",
    "small-es": "8cb0974f29ca24d6b645518c430efc8c57cd0073",
    **dict.fromkeys(("tiny-ar", "tiny-ja", "small-ja", "tiny-tl", "tiny-vi", "tiny-zh")),
}
_STREAMING_SHA256 = {
    "tiny-en": {
        "config.json": "166861753adaf928ae99b3709bfb1da47cb76319be58f37c6f9b7a539ce371f0",
        "model.safetensors": "0ab3443dabd95a4afb35f0a26155428c03b7c3c450fa6923ffdac4510ba3d040",
        "tokenizer.json": "28bbc54a47dfa33673affa26010f23ac452685b18c76e81451d9b3ea25a54d54",
    },
    "tiny-de": {
        "config.json": "6c49ec398e57e1c3146c77772089287746fe3f6209ad2579c70bc8e8eb304424",
        "model.safetensors": "c507ab76d07e1b904e620ff508f766f7f75fa78c8c0783b8165e258f5143ac45",
        "tokenizer.json": "983ec5f1b76300b74be6a764edc034a16e2912c38a8a8c0e4d51af355b6b755d",
    },
}
# Tokens per second with another language's tokenizer. Other scripts may take 3 tokens a letter.
_SCRIPT_TOKEN_RATES = {"Latn": 20.0, "Cyrl": 20.0}
_BYTE_TOKEN_RATE = 60.0


@dataclass(frozen=True)
class Source:
    """A hub repository. Without a revision, the newest commit is used and recorded."""

    repo: str
    revision: str | None = None
    sha256: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """`tokenizer` is the fallback for a `source` that has none, truncated to `vocab_size` ids.

    `spoken_languages` overrides the language in `name`. The primary language is first.
    """

    job: Job
    name: str
    source: Source
    license: str = MIT
    tokenizer: Source | None = None
    vocab_size: int | None = None
    spoken_languages: tuple[str, ...] = ()

    @property
    def size(self) -> str:
        return self.name.partition("-")[0]

    @property
    def languages(self) -> tuple[str, ...]:
        return self.spoken_languages or (self.name.partition("-")[2],)

    @property
    def language(self) -> str:
        return self.languages[0]

    @property
    def tokens_per_second(self) -> float:
        """The max_new_tokens per second of audio that an export recommends to its clients."""
        published = next(v for v in VARIANTS if v.source == self.source)
        if self.languages != published.languages:
            return max(map(get_script_token_rate, self.languages))
        if self.job == "streaming":
            return get_streaming_token_rate(self.language)
        return get_default_token_rate(self.language)


_BASE_EN = Source(
    "onnx-community/moonshine-base-ONNX",
    "b1e9b6aae3c3c7298f10c3798393fdf38e8fbbad",
    {
        "onnx/encoder_model.onnx": "153e128e7abd64a74ee47f2c3f585c3171c4d46cbb368b032827934c4e01e779",
        "onnx/decoder_model_merged.onnx": "58778763ca8438963190244d6b26572bdca2cedec56a4b91e828f3f2d69ef3c5",
        "onnx/encoder_model_quantized.onnx": "1dd9ab0a7f987113d30affcba5a068d11c8f90fa0223caa3e491ade431ad9751",
        "onnx/decoder_model_merged_quantized.onnx": "cc9f3cd6698a369c6008b41aa60aa3fb3322e7f03c9bdf19d8e6b7200afca4f3",
        "tokenizer.json": "7b913404bdd039af4756783218af4440bc07fb7d6d8258d677e34f95b3ec416f",
    },
)
_TINY_EN = Source(
    "onnx-community/moonshine-tiny-ONNX",
    "a6da1241cd305dcd64eab1edbd615f2bb9aabb95",
    {
        "onnx/encoder_model.onnx": "cbbf580f703b2af2137e0f6d14cd87f31cc67bd858bfd8715403a9489982d1a5",
        "onnx/decoder_model_merged.onnx": "4131cef00b62942e9cdef691101f2cc7dbbcd828d71eee8c6c46c28fd051d6cb",
        "onnx/encoder_model_quantized.onnx": "c6fc4b7bc5af75c0591fd157a1f3829b533d18e9769a888fd95a62e470dd4f4a",
        "onnx/decoder_model_merged_quantized.onnx": "eed87831c3a6103534aae7d47a5d485025c659a1323901513961c39fe8a1a367",
        "tokenizer.json": "7b913404bdd039af4756783218af4440bc07fb7d6d8258d677e34f95b3ec416f",
    },
)
ENGLISH_TOKENIZER = _BASE_EN


VARIANTS = (
    Variant("attention", "base-en", _BASE_EN, tokenizer=ENGLISH_TOKENIZER),
    Variant("attention", "tiny-en", _TINY_EN, tokenizer=ENGLISH_TOKENIZER),
    Variant(
        "attention",
        "base-es",
        Source("moonshine-ai/moonshine-es"),
        COMMUNITY,
        ENGLISH_TOKENIZER,
        32000,
    ),
    *(
        Variant(
            "attention",
            name,
            Source(f"moonshine-ai/moonshine-{name}", revision),
            COMMUNITY,
            ENGLISH_TOKENIZER,
        )
        for name, revision in _PYTORCH_REVISIONS.items()
    ),
    *(
        Variant(
            "streaming",
            name,
            Source(
                f"moonshine-ai/moonshine-streaming-{name.removesuffix('-en')}",
                revision,
                _STREAMING_SHA256.get(name, {}),
            ),
            tokenizer=ENGLISH_TOKENIZER if name.endswith("-en") else None,
        )
        for name, revision in _STREAMING_REVISIONS.items()
    ),
)


def find_variant(job: Job, name: str, any_language: bool = False) -> Variant:
    """With `any_language`, a `name` with an unpublished language maps to the English variant."""
    variants = {variant.name: variant for variant in VARIANTS if variant.job == job}
    key = name.strip().lower().replace("_", "-")
    if key in variants:
        return variants[key]
    size, _, language_tag = key.partition("-")
    english = variants.get(f"{size}-en")
    language = parse_language_code(language_tag) if english else None
    if english and language and any_language:
        return replace(
            variants.get(f"{size}-{language}", english), name=key, spoken_languages=(language,)
        )
    if other := next((variant for variant in VARIANTS if variant.name == key), None):
        raise UsageError(
            f"{key} is not among the {job} variants. Run `moonshine-export {other.job} {key}`, "
            "or choose another from `moonshine-export list`."
        )
    if language:
        raise UsageError(
            f"Moonshine has published no {job} model {key}. Pass your own with --checkpoint "
            "(CHECKPOINT= for make), or choose one from `moonshine-export list`."
        )
    if english and any_language:
        raise UsageError(f"{language_tag!r} is not a language code. Use one, as in {size}-fr.")
    # A bare size most likely refers to the English variant.
    suffix = "-en" if english and not language_tag else "-" + key.rpartition("-")[2]
    same_language = [n for n in variants if n.endswith(suffix)]
    closest = difflib.get_close_matches(key, same_language or variants, n=1, cutoff=0)[0]
    raise UsageError(
        f"There is no {job} variant {name!r}. Did you mean {closest}? "
        "`moonshine-export list` shows them all."
    )


def find_published_variant(repository: str) -> Variant | None:
    """Return the variant published as `repository`, which may be any of its aliases."""
    match = _PUBLISHED_NAME.fullmatch(repository.strip().lower())
    if not match or not (match["size"] or match["language"] == "es"):
        return None
    job = "streaming" if match["streaming"] else "attention"
    name = f"{match['size'] or 'base'}-{match['language'] or 'en'}"
    return next((v for v in VARIANTS if (v.job, v.name) == (job, name)), None)


def parse_language_code(text: str) -> str | None:
    """Return "de" for "de", "deu" or "de_CH", and None if `text` is not a language code."""
    import langcodes

    tag = text.strip().lower().replace("_", "-")
    if not langcodes.tag_is_valid(tag):
        return None
    subtag = tag.partition("-")[0]
    # Normalizing would turn Moonshine's "tl" into "fil".
    return subtag if len(subtag) == 2 else langcodes.get(tag).prefer_macrolanguage().language


def get_script_token_rate(language: str) -> float:
    """Return an upper bound on tokens per second for `language`, with any tokenizer."""
    import langcodes

    locale = langcodes.get(language).maximize()
    # For a language without data, langcodes defaults to the script and territory of English.
    is_guess = locale.territory == "US" and language != "en"
    script = "" if is_guess else locale.script
    return _SCRIPT_TOKEN_RATES.get(f"{script}", _BYTE_TOKEN_RATE)
