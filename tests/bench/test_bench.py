"""The benchmarks run and score correctly. No test asserts an absolute duration."""

import dataclasses
import json
import types

import pytest

from moonshine_export.bench import bundle, conditions, interfaces, streaming, timing
from moonshine_export.bench.baselines import Candidate
from moonshine_export.bench.timing import Report
from moonshine_export.runtime.attention.layout import BUNDLE
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.runtime.opening import open_export
from moonshine_export.validate.scoring import compute_error_rate
from support.programs import run


def run_bench(*arguments):
    report = json.loads(run("bench", *arguments, "--json").stdout)
    return [
        [dict(zip(t["columns"], row, strict=True)) for row in t["rows"]] for t in report["tables"]
    ]


def test_error_rates_follow_the_published_normalization():
    references = ["Hello, wide world!", "Ａ b"]
    assert compute_error_rate(references, ["hello world", "a b"]) == pytest.approx(1 / 5)
    assert compute_error_rate(["今日 は。"], ["今日わ"], "ja") == pytest.approx(1 / 3)


def test_the_loop_table_compares_each_time_and_text_with_its_baseline(monkeypatch, clips):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, process_time=lambda: 0)
    scripts = {
        "fast": (1, "one two three five"),
        "exact": (4, "one six"),
        "parent float": (2, "one two three four"),
    }

    class ScriptedLoop:
        def __init__(self, encoder, *_):
            self.seconds, self.text = scripts[encoder]

        def transcribe(self, samples):
            clock.now += self.seconds
            return self.text

    monkeypatch.setattr(bundle, "PlainLoop", ScriptedLoop)
    monkeypatch.setattr(timing, "time", clock)
    candidates = {
        name: types.SimpleNamespace(encoder=name, decoder=name, megabytes=1) for name in scripts
    }
    clip = dataclasses.replace(clips[0], text="one two three five")
    model = types.SimpleNamespace(language="en", token_rate=13)
    rows = bundle._benchmark_plain_loop(candidates, None, [clip], 1, model).rows
    assert [row[3:] for row in rows] == [("", 25, 0), (4, 75, 75), (2, 0, 25)]
    assert rows[0][2] == pytest.approx(16000 / len(clip.samples), abs=1e-4)


def test_interleave_discards_the_warm_up_and_drops_failing_systems():
    calls, notes = [], []

    def run_system(system, workload):
        calls.append(f"{system}{workload}")
        if calls[-1] == "b1":
            raise MoonshineError("it crashed")
        return workload * 10

    timings = timing.interleave("abc", run_system, [1, 2], warm_up=[0], notes=notes)
    assert calls == ["a0", "b0", "c0", "a1", "b1", "c1", "a2", "c2"]
    assert {name: [t.result for t in rows] for name, rows in timings.items()} == {
        "a": [10, 20],
        "c": [10, 20],
    }
    assert notes == ["Skipped b: it crashed"]


def test_a_bundle_is_compared_with_its_source_graphs_and_scored(fast_bundle, clips, tmp_path):
    rows = [
        {"audio": str(c.path), "text": c.text, "words": [vars(w) for w in c.words]}
        for c in (clips[0], clips[8])
    ]
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    loop, texts, times = run_bench(fast_bundle, "--audio", tmp_path)
    assert [row["Graphs"] for row in loop] == ["fast", "exact", "parent quantized", "parent float"]
    assert all(row["WER %"] < 30 for row in loop + texts)
    assert [row["Method"] for row in times[:3]] == ["calibrated", "whisper", "moonshine"]
    sizes = [(fast_bundle / name).stat().st_size for name in BUNDLE.graphs[:2]]
    assert loop[0]["MB"] == round(sum(sizes) / 1e6, 1) and loop[3]["Differs from float, %"] == 0
    assert times[0]["Mean error, ms"] < times[1]["Mean error, ms"] and times[1]["x whisper"] == 1


def test_every_interface_is_timed_with_a_baseline(
    fast_bundle, bundle_copy, clips, tmp_path, monkeypatch
):
    workloads = {seconds: [fast_bundle / "test.wav"] for seconds in (1, 3, 8, 30, 600)}
    monkeypatch.setattr(interfaces, "write_workloads", lambda *_: workloads)
    monkeypatch.setattr(interfaces, "_ROUNDS", 1)
    monkeypatch.setattr(interfaces, "_WARM_UP_COUNT", 1)
    monkeypatch.setattr(interfaces, "_STARTUP_ROUNDS", 1)
    candidates = {
        "fast": Candidate.from_directory(fast_bundle),
        "baseline": Candidate.from_directory(bundle_copy),
    }
    *_, library, memory, long_file, _ = interfaces.measure_interfaces(
        fast_bundle, fast_bundle / "tokens.txt", candidates, clips, [], tmp_path, Report()
    )
    assert [row[0] for row in library.rows] == ["1 s", "8 s", "30 s"]
    assert [row[0] for row in memory.rows] == ["fast", "baseline"]
    # Both candidates are the same files, whose weights alone take 28 MB.
    assert all(28 < row[1] < 1000 and row[2] == pytest.approx(1, abs=0.2) for row in memory.rows)
    assert all(ratio == pytest.approx(one / two, rel=0.1) for _, one, two, ratio in library.rows)
    assert [row[:2] for row in long_file.rows] == [
        ("transcribe", "this folder"),
        ("moonshine_timestamps.py", "this folder"),
        ("moonshine_timestamps.py", "baseline"),
        ("Python loop", "fast"),
    ]


def test_streaming_systems_replay_the_same_transcripts(
    anira_export, fast_export, int8_export, checkpoint, clips
):
    calls, updates = run_bench(fast_export, "--audio", clips[0].path, "--checkpoint", checkpoint)
    assert [row["System"] for row in calls] == [
        "anira contract",
        "fast contract",
        "fast contract, int8",
    ]
    assert [row["System"] for row in updates[3:]] == [
        "Moonshine 0.1.6, float",
        "Moonshine 0.1.6, int8",
    ]
    assert updates[1]["Calls"] == updates[2]["Calls"] < updates[0]["Calls"]


def test_an_sdk_export_is_compared_with_moonshines_published_graphs(
    sdk_export, checkpoint, clips, monkeypatch
):
    monkeypatch.setattr(streaming, "get_drivers", lambda _: [])
    report = Report()
    streaming.bench_sdk(sdk_export, clips[:1], 1, str(checkpoint), None, report)
    errors, graphs, _, transcripts, *_ = report.tables
    assert [row[0] for row in errors.rows] == ["this folder", "Moonshine 0.1.6"]
    size = sum(path.stat().st_size for path in sdk_export.glob("*.ort"))
    assert errors.rows[0][1] == round(size / 1e6, 1)
    assert all(0 < error < 0.3 for row in errors.rows for error in row[2:])
    exported, peer = graphs.rows
    assert exported[-1] == 1 and peer[-1] == pytest.approx(peer[-2] / exported[-2], rel=0.2)
    assert exported[-2] == pytest.approx(sum(exported[1:-2]), abs=0.4)
    assert transcripts.rows[0][2] == 0


def test_each_condition_is_scored_by_both_methods(fast_bundle, clips, monkeypatch):
    monkeypatch.setattr(conditions, "_CLIPS_PER_SOUND", 1)
    monkeypatch.setattr(conditions, "_SINGLE_WORD_COUNT", 2)
    speech, noise, *_ = conditions.measure_conditions(open_export(fast_bundle), clips[8:9])
    rates = {name: rate for name, rate, _ in speech.rows}
    assert rates["as they are"] == 0 < rates["single words in silence"] + rates["noise at 0 dB"]
    assert [row[:3] for row in noise.rows] == [(n, 1, 0) for n in ("claps", "typing", "music")]
