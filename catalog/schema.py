"""The schema of an export's record: provenance, build options and measured choices."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from ..runtime.engine import Precision
from ..runtime.errors import MoonshineError
from ..runtime.files import read_json
from ..runtime.streaming.contract import ContractName
from ..runtime.targets import Target, find_target
from ..upstream.provenance import Provenance
from ..upstream.variants import Job

Profile = Literal["exact", "fast"]
PROFILES: tuple[Profile, ...] = get_args(Profile)
USER_SPEECH = "the user's aligned speech"
SYNTHETIC_SPEECH = "synthetic speech"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class BuildOptions:
    """A bundle has a `profile`, and a streaming export has a `contract`.

    An export for a `client` has fast graphs with int8 weights and that client's graph signatures.
    """

    profile: Profile | None = None
    contract: ContractName | None = None
    int8: bool = False
    client: str | None = None

    def __post_init__(self) -> None:
        if not find_target(self.profile, self.contract, self.client):
            raise ValueError(
                f"this version has no target with the options {' '.join(self.name_parts)}"
            )

    @property
    def target(self) -> Target:
        target = find_target(self.profile, self.contract, self.client)
        assert target is not None
        return target

    @property
    def name_parts(self) -> list[str]:
        if self.client:
            return [self.client]
        words = [f"{self.profile or self.contract}"]
        return [*words, "int8"] if self.int8 else words


@dataclass(frozen=True)
class Alignment:
    """The alignment heads for word timestamps. Empty `heads` means all, and `note` may say why."""

    heads: tuple[int, ...] = ()
    offset_seconds: float = 0.0
    calibrated_on: str = SYNTHETIC_SPEECH
    note: str = ""
    held_out_error_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Choices:
    """Settings selected by measurement, which can differ between processors.

    `client_alignment` is built into the graph, for a client that computes word timestamps itself.
    """

    alignment: Alignment | None = None
    precisions: dict[str, Precision] | None = None
    client_alignment: Alignment | None = None

    def get_alignments(self) -> dict[str, Any]:
        """Return the choices that config.json repeats."""
        alignments = {"alignment": self.alignment, "client_alignment": self.client_alignment}
        return {key: msgspec.to_builtins(value) for key, value in alignments.items() if value}


@dataclass(frozen=True)
class FineTune:
    """A checkpoint that Moonshine AI did not publish. A None field is unspecified.

    `moonshine_license` is the licence of the published base model. `inherited_license` is that of
    another fine-tune, into which this one was merged.
    """

    moonshine_license: str
    license: str | None = None
    base_model: str | None = None
    inherited_license: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """Error rates on a user's data, as fractions. `interval` bounds the rate minus PyTorch's.

    `data` is only a label. `data_sha256` identifies the audio and the transcripts that were scored.
    """

    data: str
    clips: int
    seconds: float
    unit: Literal["word", "character"]
    error_rate: float
    runtime: str
    pytorch_error_rate: float | None = None
    interval: tuple[float, float] | None = None
    data_sha256: str | None = None

    @property
    def key(self) -> tuple[str, str]:
        """A later result replaces an earlier one with the same key."""
        return self.data_sha256 or self.data, self.runtime


def require_directory_name(name: str) -> None:
    """Raise ValueError unless `name` is a valid directory name, locally and on the hub."""
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise ValueError(f"{name!r} is not a name of up to 80 letters, digits, '.', '-' and '_'")


@dataclass(frozen=True)
class Record:
    """`edited` is true if the user has modified files, which a later export must not delete.

    `name` and `languages` are set only if they differ from the variant's. `facts` is the runtime
    config, for a target whose client owns config.json.
    """

    job: Job
    variant: str
    license: str | None
    source: Provenance
    options: BuildOptions
    choices: Choices = Choices()
    tools: dict[str, str] = field(default_factory=dict)
    changes: tuple[str, ...] = ()
    edited: bool = False
    name: str | None = None
    languages: tuple[str, ...] = ()
    fine_tune: FineTune | None = None
    evaluations: tuple[Evaluation, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_directory_name(self.variant)
        require_directory_name(self.title)
        if self.options.target.job != self.job:
            raise ValueError(f"the options are not those of the job {self.job}")

    @property
    def title(self) -> str:
        return self.name or self.variant

    @property
    def moonshine_license(self) -> str | None:
        return self.fine_tune.moonshine_license if self.fine_tune else self.license

    @property
    def stand_in(self) -> bool:
        return self.source.stand_in is not None

    @property
    def directory_name(self) -> str:
        """The export directory's name. The published options, "exact" and "anira", add nothing."""
        words = [word for word in self.options.name_parts if word not in ("exact", "anira")]
        if self.stand_in:
            words.append("stand-in")
        return "-".join([self.title, *words])

    def with_choices(
        self, alignment: Alignment | None = None, precisions: dict[str, Precision] | None = None
    ) -> Record:
        """Return a copy with `alignment` and `precisions` replaced, where they are passed."""
        old = self.choices
        alignment, precisions = alignment or old.alignment, precisions or old.precisions
        return replace(self, choices=replace(old, alignment=alignment, precisions=precisions))

    def is_same_build(self, other: Record) -> bool:
        is_same_target = self.job == other.job and self.directory_name == other.directory_name
        return is_same_target and self.source.is_same_source(other.source)


def read_versioned[T](path: Path, schema: type[T]) -> T:
    content = read_json(path)
    version = content.get("format_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise MoonshineError(
            f"{path} has format version {version!r}, and this program reads up to "
            f"{FORMAT_VERSION}. Update moonshine-export."
        )
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise MoonshineError(
            f"{path} is corrupt ({error}). Correct it, or export or download it again."
        ) from error


def to_versioned(content: object, **derived: Any) -> dict[str, Any]:
    """Return `content` as versioned JSON data. `derived` keys are only for external readers."""
    fields = msgspec.to_builtins(content, order="deterministic")
    return {"format_version": FORMAT_VERSION, **derived, **fields}
