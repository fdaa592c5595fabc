"""The mixed-precision search: keeping the most sensitive matmuls in float until a model passes."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from ..catalog.validation_report import Check, Metric
from ..runtime.errors import MoonshineError
from ..surgery.quantization import PrecisionMap, QuantizationConfig
from ..validate.thresholds import ENCODER_ERROR, WORDS_DIFFERING

log = logging.getLogger(__name__)

# The maximum ratio of a metric to its threshold on the tuning audio: a margin for other audio.
_MAX_RATIO = 0.9


def find_failed_metrics(failures: Iterable[Check]) -> set[str]:
    """Return the metrics above their thresholds, unless a failure has another cause too."""
    names: set[str] = set()
    for check in failures:
        failed = {metric.name for metric in check.metrics if metric.is_failed}
        if not failed:
            return set()
        names |= failed
    # More precision cannot fix a client whose transcript differs from ours on the same files.
    return names - {WORDS_DIFFERING}


class Quantizer:
    """A float model that can be quantized. Each weight's name starts with its component's."""

    default_config: QuantizationConfig

    def list_weights(self) -> Collection[str]:
        """Return the valid keys of a precision map."""
        raise NotImplementedError

    def measure_sensitivity(self) -> dict[str, float]:
        """Return each matmul's quantization error under `default_config`, on the tuning audio."""
        raise NotImplementedError

    def evaluate(self, config: QuantizationConfig) -> list[Metric]:
        """Return the errors against PyTorch on the tuning audio."""
        raise NotImplementedError

    def configure(self, precisions: PrecisionMap | None) -> QuantizationConfig:
        if not precisions or precisions == self.default_config.precisions:
            return self.default_config
        if unknown := precisions.keys() - self.list_weights():
            raise MoonshineError(
                f"The choices give a precision for {min(unknown)}, which this model lacks. "
                "Correct the name."
            )
        return replace(self.default_config, precisions=precisions)

    @cached_property
    def _ranking(self) -> list[str]:
        """The weights, most sensitive first. An untied embedding is not a matmul, and is last."""
        errors = self.measure_sensitivity()
        embedding = {self.default_config.embedding}.intersection(self.list_weights())
        return [*sorted(errors, key=lambda name: -errors[name]), *embedding]

    def search_mixed_precision(
        self, precisions: PrecisionMap, failed_metrics: set[str]
    ) -> PrecisionMap | None:
        """Return `precisions` with at least one more weight in float, or None if none is left."""
        result, defaults = None, self.default_config.precisions
        while failed_metrics:
            # The decoder inherits the encoder's error, so the encoder is fixed first.
            prefix = "encoder." if ENCODER_ERROR in failed_metrics else ""
            names = (name for name in self._ranking if name.startswith(prefix))
            # Doubling the number of float weights each time takes few evaluations.
            count = 1 + sum(defaults.get(name) != value for name, value in precisions.items())
            selected = [name for name in names if precisions.get(name) != "float"][:count]
            if not selected:
                break
            metric_name = min(failed_metrics)
            log.info("The %s is too high; keeping in float: %s", metric_name, ", ".join(selected))
            fallback: PrecisionMap = dict.fromkeys(selected, "float")
            precisions = result = precisions | fallback
            metrics = self.evaluate(replace(self.default_config, precisions=precisions))
            failed_metrics = {metric.name for metric in metrics if metric.ratio > _MAX_RATIO}
        return result
