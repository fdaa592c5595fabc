"""The generated part of a model card, rendered from the records of one export or of several."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..runtime.files import CONFIG_FILE, read_json
from ..runtime.streaming.contract import Contract
from ..runtime.streaming.formats import find_format
from ..runtime.streaming.sdk_contract import get_sdk_streaming_size
from ..runtime.targets import get_sdk_size
from ..runtime.text.tokens import get_client_token_rate, parse_token_rate
from ..upstream.variants import COMMUNITY
from . import summary
from .card_parts import Card
from .licenses import COMMUNITY_ATTRIBUTION, COMMUNITY_ID, OTHER, POWERED_BY, build_hub_fields
from .schema import FineTune, Record
from .validation_report import ValidationReport, select_worst

TEMPLATE_DIRECTORIES = [Path(__file__).with_name("templates")]
_FILE_CONSUMERS = (
    (r"^upstream/", "Moonshine's SDK; these are its own files, unchanged"),
    (r"encoder_model\.ort", "every client"),
    (
        r"decoder_with_attention",
        "the script, sherpa-onnx, your own code, the SDK's word timestamps",
    ),
    (r"decoder_model_merged", "Moonshine's SDK"),
    (r"tokens\.txt", "the script, sherpa-onnx"),
    (r"tokenizer\.bin", "Moonshine's SDK, anira"),
    (r"\.model\.json$", "anira"),
    (r"config\.json", "your own code: dimensions, tensors and alignment heads"),
    (r"\.wav$", "trying it out (synthetic speech)"),
    (r"\.py$", "Python 3.10 or newer"),
    (r"^vectors", "testing your own code"),
    (r"LICENSE|NOTICE", "anyone who passes the files on"),
)


def read_recorded_config(directory: Path, record: Record) -> dict[str, Any]:
    """Return the runtime config: config.json, or `record.facts` if the client owns that file."""
    return record.facts if record.options.target.owns_config else read_json(directory / CONFIG_FILE)


@dataclass(frozen=True)
class CardSubject:
    """The template data of one export. A shared card repeats the user text of `card`."""

    record: Record
    config: dict[str, Any]
    report: ValidationReport
    sizes: Mapping[str, int]
    card: Card

    @classmethod
    def from_directory(
        cls, directory: Path, record: Record, sizes: Mapping[str, int], card: Card
    ) -> CardSubject:
        config = read_recorded_config(directory, record)
        return cls(record, config, ValidationReport.read(directory), sizes, card)

    @property
    def languages(self) -> tuple[str, ...]:
        return self.record.languages or (self.record.variant.partition("-")[2],)

    @property
    def app_size(self) -> int:
        return sum(self.sizes.get(name, 0) for name in self.record.options.target.app_files)

    @property
    def format_sizes(self) -> Counter[str]:
        sizes = Counter[str]()
        for path, size in self.sizes.items():
            if (export_format := find_format(path)) and not path.startswith("upstream/"):
                sizes[export_format.title] += size
        return sizes

    @property
    def license_text(self) -> str:
        return render_license(self.record.moonshine_license, self.record.fine_tune, self.sizes)

    def describe_consumers(self, path: str) -> str:
        if self.record.options.client and path in self.record.options.target.app_files:
            return "your app"
        consumers = (consumer for pattern, consumer in _FILE_CONSUMERS if re.search(pattern, path))
        export_format = find_format(path)
        return next(consumers, export_format.title if export_format else "")

    def render_guide(self, directory: str) -> Any:
        """Return the target's template module, which has `heading` and `introduction`."""
        record, config = self.record, self.config
        if record.job == "streaming":
            rate = get_client_token_rate(config, self.languages[0])
            size = get_sdk_streaming_size(record.variant)
        else:
            stored_rate = config.get("defaults", {}).get("tokens_per_second")
            rate = parse_token_rate(stored_rate, self.languages[0])
            size = get_sdk_size(config["num_layers"])
        # A config.json may have been edited, so only numeric values reach the example code.
        values: dict[str, Any] = {k: v for k, v in config.items() if isinstance(v, int | float)}
        values |= {"directory": json.dumps(directory), "name": record.directory_name, "size": size}
        values |= {"rate": f"{rate:g}", "download": summary.format_size(self.app_size)}
        if record.options.contract == "anira":
            values["anira_model"] = Contract.from_config(config, Path(directory)).anira_model
        return _load_template(record.options.target.template).make_module(values)


def generate_card(subjects: Mapping[str, CardSubject]) -> Card:
    """`subjects` is keyed by export directory, relative to the card ("." for a single export)."""
    records = [subject.record for subject in subjects.values()]
    bases = {r.source.repo or (r.fine_tune and r.fine_tune.base_model) or "" for r in records}
    metadata = build_license_fields([(r.moonshine_license, r.fine_tune) for r in records]) | {
        "language": sorted({code for subject in subjects.values() for code in subject.languages}),
        "pipeline_tag": "automatic-speech-recognition",
        "tags": ["moonshine", "onnx", "on-device"],
        "base_model": sorted(bases - {""}),
    }
    directories_by_license: dict[str, list[str]] = {}
    for directory, subject in subjects.items():
        directories_by_license.setdefault(subject.license_text, []).append(directory)
    body = _load_template("card").render(
        exports=subjects,
        guides={name: subject.render_guide(name) for name, subject in subjects.items()},
        licenses=directories_by_license,
        attribution=any(r.moonshine_license == COMMUNITY for r in records)
        and f"**{POWERED_BY}.** {COMMUNITY_ATTRIBUTION}.",
    )
    return Card(format_metadata(metadata), body.strip(), has_markers=True)


def build_license_fields(models: Sequence[tuple[str | None, FineTune | None]]) -> dict[str, str]:
    """Return the card's licence metadata for (base licence, fine-tune) pairs."""
    if any(base_license == COMMUNITY for base_license, _ in models):
        return build_hub_fields(COMMUNITY_ID)
    ids = {fine_tune.license if fine_tune else "mit" for _, fine_tune in models}
    if None in ids:
        return {}
    if len(ids) > 1:
        return {"license": OTHER, "license_name": "see-each-folder"}
    return build_hub_fields(f"{ids.pop()}")


def format_metadata(fields: Mapping[str, Any]) -> str:
    """Format `fields` as YAML. JSON values are valid YAML, and a quoted string stays a string."""
    return "\n".join(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value)


def render_license(base_license: str | None, fine_tune: FineTune | None, files: Iterable) -> str:
    is_community = base_license == COMMUNITY
    template = _load_template("license")
    return template.render(is_community=is_community, fine_tune=fine_tune, files=files).strip()


def escape_markdown(text: object) -> str:
    """Escape the Markdown and HTML syntax in `text`, and collapse its whitespace."""
    escaped = re.sub(r"[\\`*\[\]|#~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _load_template(name: str) -> Any:
    environment = _create_environment(*TEMPLATE_DIRECTORIES)
    return environment.get_template(f"{name}.md", globals={"summary": summary})


@functools.cache
def _create_environment(*directories: Path) -> Environment:
    """An environment keeps its compiled templates."""
    loader = FileSystemLoader(directories)
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"text": escape_markdown, "worst": select_worst}
    return environment
