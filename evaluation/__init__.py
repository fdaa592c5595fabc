"""Error rates of exports and their PyTorch models on the user's transcribed speech."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Literal

from ..catalog.catalog import Catalog
from ..catalog.schema import Evaluation
from ..catalog.staging import amend_directory
from ..catalog.validation_report import ValidationReport
from ..catalog.verify import require_intact
from ..export.finishing import write_records
from ..runtime.audio.manifest import TEXT_KEYS, Clip, find_clips
from ..runtime.errors import MoonshineError, UsageError, describe_error
from ..runtime.files import CATALOG_FILE, AnyPath, to_paths
from ..runtime.opening import find_export
from ..upstream.provenance import hash_file
from ..validate.scoring import (
    bootstrap_paired_interval,
    count_errors,
    get_error_unit,
    normalize_text,
)
from .transcription import Hypothesis, PyTorchModel, find_model_loaders, transcribe_clips

log = logging.getLogger(__name__)

PYTORCH = "PyTorch"


@dataclass(frozen=True)
class Score:
    """One model's results. `difference` is its `error_rate` minus that of the `pytorch` row."""

    name: str
    size: int
    error_rate: float
    errors: list[int]
    texts: list[str]
    pytorch: str | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class ScoredClip:
    audio: str
    offset: float | None
    text: str
    length: int

    @classmethod
    def from_clip(cls, clip: Clip, length: int) -> ScoredClip:
        return cls(str(clip.path), clip.span[0] if clip.span else None, clip.text or "", length)


@dataclass(frozen=True)
class Results:
    """Each score's lists follow `clips`. `unreadable` has the errors of the skipped clips."""

    data: str
    language: str
    unit: Literal["word", "character"]
    seconds: float
    clips: list[ScoredClip]
    scores: list[Score]
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class RecordError(MoonshineError):
    """The clips were scored, but an export could not store its metrics. `results` has them."""

    def __init__(self, message: str, results: Results) -> None:
        super().__init__(message)
        self.results = results


def evaluate(
    folders: AnyPath | Iterable[AnyPath],
    audio: AnyPath | Iterable[AnyPath],
    checkpoints: AnyPath | Iterable[AnyPath] = (),
    record: bool = False,
    data_name: str | None = None,
    limit: int | None = None,
    engine: str = "onnxruntime",
    threads: int = 0,
) -> Results:
    """Transcribe the data with each export and its PyTorch model. Only `record` writes anything."""
    exports = {path: find_export(path, engine, threads) for path in to_paths(folders)}
    catalogs = {path: Catalog.read(path / CATALOG_FILE) for path in exports}
    records = {path: catalog.get_root_record(path) for path, catalog in catalogs.items()}
    languages = [export.language for export in exports.values()]
    if len(set(map(get_error_unit, languages))) != 1:
        raise UsageError("Pass one or more exports, all scored in words or all in characters.")
    for directory in exports if record else ():
        require_intact(directory, "Export it again, or omit --record.")
    notes = [f"{path} has stand-in weights." for path in records if records[path].stand_in]
    clips = _select_clips(to_paths(audio), limit, notes)
    loaders = find_model_loaders(records, to_paths(checkpoints), notes)

    hypotheses: dict[str, list[Hypothesis]] = {}
    sizes: dict[str, int] = {}
    baseline_names: dict[str, str] = {}
    pytorch_names: dict[object, str] = {}
    for directory in list(exports):
        # One model at a time is in memory.
        export = exports.pop(directory)
        hypotheses[str(directory)] = transcribe_clips(export, clips, directory.name)
        sizes[str(directory)] = export.size
        if (loader := loaders.get(directory)) and loader not in pytorch_names:
            name = PYTORCH if len(set(loaders.values())) == 1 else f"{PYTORCH} of {directory}"
            model = PyTorchModel(loader(), export)
            hypotheses[name] = transcribe_clips(model, clips, PYTORCH)
            sizes[name] = model.size
            pytorch_names[loader] = name
        if loader:
            baseline_names[str(directory)] = pytorch_names[loader]

    name = data_name or _get_data_name(to_paths(audio))
    results = _score_hypotheses(name, languages[0], clips, hypotheses, sizes, baseline_names)
    results = replace(results, notes=notes)
    if record:
        is_readable = [not error for error in _list_read_errors(hypotheses)]
        _record_results(catalogs, results, list(compress(clips, is_readable)), data_name, engine)
    return results


def _select_clips(paths: Sequence[Path], limit: int | None, notes: list[str]) -> list[Clip]:
    all_clips = find_clips(paths)
    clips = [clip for clip in all_clips if clip.text is not None]
    if not any(normalize_text(clip.text or "") for clip in clips):
        raise MoonshineError(
            f"{', '.join(map(str, paths))} has no transcripts. Pass a manifest with each clip's "
            f"transcript in a field named {', '.join(TEXT_KEYS[:2])} or {TEXT_KEYS[2]}."
        )
    if len(clips) < len(all_clips):
        notes.append(f"{len(all_clips) - len(clips)} clips have no transcript, and were skipped.")
    if limit and limit < len(clips):
        # Manifests are often sorted by speaker, so the first clips would be a poor sample.
        clips = [clips[index * len(clips) // limit] for index in range(limit)]
    return sorted(clips, key=lambda clip: (clip.path, clip.span or (0, 0)))


def _get_data_name(paths: Sequence[Path]) -> str:
    """Return a display name, never recorded. A manifest's name is generic, so add its parent's."""
    resolved = (path.resolve() for path in paths)
    return ", ".join(p.name if p.is_dir() else f"{p.parent.name}/{p.name}" for p in resolved)


def _list_read_errors(hypotheses: dict[str, list[Hypothesis]]) -> list[str]:
    return [max(h.error for h in row) for row in zip(*hypotheses.values(), strict=True)]


def _score_hypotheses(
    data_name: str,
    language: str,
    clips: Sequence[Clip],
    hypotheses: dict[str, list[Hypothesis]],
    sizes: dict[str, int],
    baseline_names: dict[str, str],
) -> Results:
    read_errors = _list_read_errors(hypotheses)
    indices = [index for index, error in enumerate(read_errors) if not error]
    if not indices:
        raise MoonshineError(read_errors[0])
    references = [clips[index].text or "" for index in indices]
    lengths = [count_errors(text, "", language)[1] for text in references]
    scores = {}
    for name, results in hypotheses.items():
        texts = [results[index].text for index in indices]
        errors = [count_errors(*pair, language)[0] for pair in zip(references, texts, strict=True)]
        scores[name] = Score(name, sizes[name], sum(errors) / max(sum(lengths), 1), errors, texts)
    for name, pytorch in baseline_names.items():
        export_score, baseline = scores[name], scores[pytorch]
        scores[name] = replace(
            export_score,
            pytorch=pytorch,
            difference=export_score.error_rate - baseline.error_rate,
            interval=bootstrap_paired_interval(export_score.errors, baseline.errors, lengths),
        )
    first_hypotheses = next(iter(hypotheses.values()))
    return Results(
        data_name,
        language,
        get_error_unit(language),
        seconds=round(sum(first_hypotheses[index].seconds for index in indices), 1),
        clips=[ScoredClip.from_clip(clips[i], n) for i, n in zip(indices, lengths, strict=True)],
        scores=sorted(scores.values(), key=lambda score: score.name in baseline_names.values()),
        unreadable=list(filter(None, read_errors)),
    )


def _record_results(
    catalogs: dict[Path, Catalog],
    results: Results,
    clips: list[Clip],
    name: str | None,
    engine: str,
) -> None:
    errors = []
    try:
        digest = _compute_data_digest(clips)
    except OSError as error:
        raise RecordError(f"Nothing was recorded. {describe_error(error)}", results) from error
    for directory, catalog in catalogs.items():
        try:
            evaluation = _build_evaluation(results, directory, digest, engine)
            _record_evaluation(directory, catalog, evaluation, name)
        except (MoonshineError, OSError) as error:
            errors.append(f"Nothing was recorded in {directory}. {describe_error(error)}")
    if errors:
        raise RecordError(" ".join(errors), results)


def _compute_data_digest(clips: Sequence[Clip]) -> str:
    """Hash the audio and transcripts of `clips`, independent of file names and order."""
    digests = {path: hash_file(path) for path in {clip.path for clip in clips}}
    rows = sorted(
        json.dumps([digests[c.path], c.span, normalize_text(c.text or "")]) for c in clips
    )
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()


def _build_evaluation(results: Results, directory: Path, digest: str, engine: str) -> Evaluation:
    scores = {score.name: score for score in results.scores}
    score = scores[str(directory)]
    return Evaluation(
        # A path may contain a user or customer name, so the default label uses the digest.
        f"data set {digest[:8]}",
        len(results.clips),
        results.seconds,
        results.unit,
        round(score.error_rate, 6),
        engine,
        round(scores[score.pytorch].error_rate, 6) if score.pytorch else None,
        score.interval and (round(score.interval[0], 6), round(score.interval[1], 6)),
        digest,
    )


def _record_evaluation(
    directory: Path, catalog: Catalog, new: Evaluation, name: str | None
) -> None:
    record = catalog.get_root_record(directory)
    evaluations = {evaluation.key: evaluation for evaluation in record.evaluations}
    old = evaluations.get(new.key, new)
    new = replace(new, data=name or old.data)
    # A run without --checkpoint has no PyTorch row, and the recorded one is still valid.
    if new.pytorch_error_rate is None:
        interval = old.interval if old.error_rate == new.error_rate else None
        new = replace(new, pytorch_error_rate=old.pytorch_error_rate, interval=interval)
    evaluations[new.key] = new
    with amend_directory(directory, catalog) as staging_directory:
        record = replace(record, evaluations=tuple(evaluations.values()))
        write_records(staging_directory, record, ValidationReport.read(staging_directory))
    log.info("Recorded the metrics in the card of %s, as %r", directory, new.data)
