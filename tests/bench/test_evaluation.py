import json
import shutil

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from moonshine_export import MoonshineError, evaluate, verify
from moonshine_export.cli.main import app
from moonshine_export.runtime.audio.samples import write_wav
from moonshine_export.validate.scoring import (
    bootstrap_paired_interval,
    compute_error_rate,
    format_word_diff,
    normalize_text,
)

SENTENCES = st.lists(st.sampled_from(["a", "B,", "c's", "dé"]), min_size=1).map(" ".join)


def write_manifest(directory, rows):
    (directory / "list.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in rows))
    return directory / "list.jsonl"


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1))
def test_error_rates_match_jiwer(pairs):
    references, hypotheses = ([normalize_text(pair[side]) for pair in pairs] for side in (0, 1))
    expected = jiwer.wer(references, hypotheses)
    assert compute_error_rate(*zip(*pairs, strict=True)) == pytest.approx(expected)
    unspaced = ([text.replace(" ", "") for text in side] for side in (references, hypotheses))
    assert compute_error_rate(references, hypotheses, "th") == pytest.approx(jiwer.cer(*unspaced))


def test_the_paired_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(40):
        # Both models share a clip's difficulty, which an unpaired interval would count as noise.
        shared = rng.poisson(rng.gamma(1, 4, 80))
        low, high = bootstrap_paired_interval(shared + rng.poisson(0.4, 80), shared, [20] * 80)
        covered_count += low <= 0.02 <= high
        assert high - low < 0.02
    assert covered_count >= 35
    assert bootstrap_paired_interval([1], [0], [5]) is None


def test_differing_words_are_marked():
    assert format_word_diff("A b c.", "a x c d", "en") == "a [-b-]{+x+} c {+d+}"
    assert format_word_diff("今日は", "今は", "ja") == "今[-日-]は"


def test_an_export_is_scored_against_pytorch_and_recorded(bundle_copy, clips, tmp_path):
    first, second = (np.pad(clip.samples, (0, 8000)) for clip in clips[:2])
    write_wav(tmp_path / "both.wav", np.concatenate([first, second]))
    (tmp_path / "broken.wav").write_text("not audio")
    rows = [
        {"audio": "both.wav", "offset": len(first) / 16000, "text": f"{clips[1].text} zebra"},
        {"audio": "both.wav", "offset": 0, "duration": len(first) / 16000, "text": clips[0].text},
        {"audio": "broken.wav", "text": "lost"},
        {"audio": clips[2].path},
    ]
    command = ["evaluate", str(bundle_copy), "--audio", str(write_manifest(tmp_path, rows))]
    result = CliRunner().invoke(app, [*command, "--record", "--data-name", "<b>ward | 1"])
    rate = f"{1 / (len(f'{clips[0].text} {clips[1].text}'.split()) + 1):.2%}"
    assert result.exit_code == 1 and "broken.wav" in result.stderr
    assert result.stdout.count(rate) == 2 and "[-zebra-]" in result.stdout
    assert "1 clips have no transcript" in result.stdout
    card = (bundle_copy / "README.md").read_text()
    row = f"| &lt;b>ward \\| 1 | 2 clips, 0.2 min | onnxruntime | {rate} of words | {rate} |"
    assert row in card
    assert (
        verify(bundle_copy) == []
        and str(tmp_path) not in (bundle_copy / "catalog.json").read_text()
    )


def test_a_fine_tune_requires_its_checkpoint_for_the_pytorch_row(
    fast_export, anira_export, checkpoint, clips, tmp_path
):
    data = write_manifest(tmp_path, [{"audio": clip.path, "text": clip.text} for clip in clips[:2]])
    results = evaluate([fast_export, anira_export], data, checkpoint)
    assert [(s.error_rate, s.difference) for s in results.scores] == [(0, 0), (0, 0), (0, None)]
    without_pytorch = evaluate(fast_export, data, limit=1)
    assert len(without_pytorch.scores) == len(without_pytorch.clips) == 1
    assert "--checkpoint" in without_pytorch.notes[0]
    other = shutil.copytree(checkpoint, tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text() + " ")
    with pytest.raises(MoonshineError, match="is not the source"):
        evaluate(fast_export, data, other)
    with pytest.raises(MoonshineError, match="has no transcripts"):
        evaluate(fast_export, clips[0].path)
