"""The validation set, the error thresholds and the float fallback."""

from dataclasses import replace

import numpy as np
import pytest

from moonshine_export.catalog.validation_report import Metric, build_check
from moonshine_export.export.mixed_precision import Quantizer, find_failed_metrics
from moonshine_export.surgery.quantization import QuantizationConfig
from moonshine_export.validate.clips import load_tuning_audio, load_validation_audio
from moonshine_export.validate.thresholds import ErrorAccumulator, tighten_thresholds


def compute_snr_db(signal, noise):
    return 20 * np.log10(signal.std() / noise.std())


def test_each_augmentation_has_its_specified_effect():
    audio = load_validation_audio("en")
    clean = audio["clean"]
    assert compute_snr_db(clean[0], audio["noise"][0] - clean[0]) == pytest.approx(15, abs=0.2)
    assert 0.3 < np.corrcoef(clean[1], audio["reverberation"][0])[0, 1] < 0.9
    power = np.abs(np.fft.rfft(audio["telephone"][0])) ** 2
    frequencies = np.linspace(0, 8000, len(power))
    assert power[(frequencies < 290) | (frequencies > 3410)].sum() < 1e-9 * power.sum()
    quiet = audio["quiet with a click"][0]
    assert quiet.max() > 0.8 and (np.abs(quiet - clean[3] / 10**1.5) > 1e-6).sum() <= 16
    assert len(audio["long"][0]) == 30 * 16000
    assert np.array_equal(load_validation_audio("en")["noise"][0], audio["noise"][0])


@pytest.mark.parametrize("language", ["en", "ko"])
def test_tuning_and_validation_sets_are_disjoint(language):
    validation, tuning = (
        {clip.tobytes() for clips in load_audio(language).values() for clip in clips}
        for load_audio in (load_validation_audio, load_tuning_audio)
    )
    assert len(tuning) > 9 and not validation & tuning


def test_source_graphs_only_tighten_the_thresholds():
    metrics = [Metric("encoder error", 0.01, 0.09, condition) for condition in ("clean", "noise")]
    source = [replace(metrics[0], value=0.47), replace(metrics[1], value=0.03)]
    assert [metric.threshold for metric in tighten_thresholds(metrics, source)] == [0.09, 0.03]


def test_attention_error_is_the_maximum_over_layers():
    expected = np.full((8, 2, 3, 4), 0.25)
    actual, errors = expected.copy(), ErrorAccumulator()
    actual[5] = 0
    errors.add_attention(actual, expected, "clean")
    assert errors.get_metrics() == [Metric("attention error", 0.5, 0.1, "clean")]


def test_nan_metric_fails():
    assert build_check("it", [], [Metric("error", np.nan, 1)]).status == "failed"


def test_a_check_stores_its_metrics_under_the_released_keys():
    metrics = [Metric("logits error", 0.5, 1, "noise", "first call"), Metric("calls", 9)]
    check = build_check("it", [], metrics)
    assert check.figures == {"logits error (noise, first call)": 0.5, "calls": 9}
    assert check.metrics == metrics


class ScriptedQuantizer(Quantizer):
    default_config = QuantizationConfig()

    def __init__(self, *names):
        self.names = names

    def list_weights(self):
        return self.names

    def measure_sensitivity(self):
        return {name: -index for index, name in enumerate(self.names)}

    def evaluate(self, config):
        return [Metric("encoder error", 0.5 if "encoder.c" in config.precisions else 2, 1)]


def test_float_fallback_starts_in_the_encoder_and_needs_a_metric_failure():
    names = ["decoder.a", "encoder.b", "encoder.c", "encoder.d", "encoder.e"]
    failed = {"encoder error"}
    precisions = ScriptedQuantizer(*names).search_mixed_precision({}, failed)
    assert list(precisions) == ["encoder.b", "encoder.c", "encoder.d"]
    assert ScriptedQuantizer(*names[:4]).search_mixed_precision(precisions, failed) is None
    imprecise = build_check("a", [], [Metric("encoder error", 2, 1, "clean")])
    assert find_failed_metrics([imprecise]) == failed
    assert find_failed_metrics([imprecise, build_check("b", [], error="it does not load")]) == set()
