"""The streaming decoder step on real weights: those of Tiny or Base, which share its architecture.

    python -m moonshine_export.tools.measure_streaming_decoder tiny-en --audio MANIFEST

The step is lowered as for an export, and runs on the real encoder's output, not a streaming one's.
"""

import argparse
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..catalog.validation_report import Metric
from ..export.graphs.sdk_map import add_sdk_map
from ..export.streaming.formats import Lowering, get_exporter
from ..export.streaming.quantization import STEP_CONFIG
from ..export.streaming.sdk import SdkGraphs
from ..export.streaming.steps import build_steps
from ..graph.onnx_file import serialize_model
from ..runtime.audio.manifest import Clip, find_clips
from ..runtime.decoding import AlignmentHeads, decode_greedily
from ..runtime.native_output import suppress_native_output
from ..runtime.onnx_engine import OnnxEngine
from ..runtime.streaming.contract import (
    DECODER,
    FRAME_SECONDS,
    MAX_STEPS,
    MAX_TOKENS,
    STEP_SAMPLES,
)
from ..runtime.streaming.formats import ONNX, XNNPACK, Format
from ..runtime.streaming.model import StreamProtocol, make_predictor
from ..runtime.streaming.sdk_contract import DECODER as SDK_DECODER
from ..runtime.streaming.sdk_model import SdkStream
from ..runtime.streaming.stream import Stream
from ..upstream.attention_source import load_model, open_source
from ..upstream.stand_in import StandInDimensions, build_model_config, build_stand_in_weights
from ..upstream.streaming_source import StreamingSource, build_source
from ..upstream.variants import find_variant
from ..upstream.weights import ModelDimensions
from ..validate.attention.reference import get_max_tokens
from ..validate.clips import USER_AUDIO, load_validation_audio
from ..validate.pytorch_reference import PyTorchReference
from ..validate.scoring import compute_error_rate
from ..validate.streaming.closed_loop import ClosedLoop
from ..validate.streaming.probes import measure_channels, measure_embedding
from ..validate.streaming.references import build_segments
from ..validate.streaming.sdk_check import replay_update
from ..validate.thresholds import ErrorAccumulator


@dataclass(frozen=True)
class _Case:
    condition: str
    reference: PyTorchReference
    max_new_tokens: int


class RealDecoder:
    """`clips` are real speech. Those longer than a streaming segment are skipped."""

    def __init__(self, variant: str, clips: Sequence[Clip]) -> None:
        source = open_source(find_variant("attention", variant))
        self.model = load_model(source)
        self.source = self._build_streaming_source(source)
        self.contract = self.source.build_contract("fast")
        self.clips = [clip for clip in clips if len(clip.samples) < MAX_STEPS * STEP_SAMPLES]
        audio = load_validation_audio(source.variant.language)
        segments = build_segments(audio, with_augmentations=True)
        self.cases = [self._encode_case(USER_AUDIO, clip.samples) for clip in self.clips]
        self.cases += [self._encode_case(s.condition, s.samples) for s in segments]

    def _build_streaming_source(self, source: Any) -> StreamingSource:
        """The streaming encoder has random weights, and its output is never used."""
        dimensions = ModelDimensions.from_config(self.model.config)
        sizes = StandInDimensions(
            dimensions.hidden_size,
            dimensions.hidden_size,
            dimensions.num_layers,
            dimensions.num_heads,
            dimensions.head_size,
            dimensions.rotary_factor,
        )
        config = build_model_config(sizes, dimensions.vocab_size, is_non_english=True)
        weights = build_stand_in_weights(config)
        weights["model.decoder.pos_emb.weight"].zero_()
        state = self.model.state_dict()
        weights |= {name: state[name] for name in state if not name.startswith("model.encoder.")}
        return build_source(
            source.variant, source.label, config, weights, source.tokenizer, source.provenance
        )

    def _encode_case(self, condition: str, samples: np.ndarray) -> _Case:
        encoded = self.model.model.encoder(torch.tensor(samples)[None]).last_hidden_state
        reference = PyTorchReference(self.source.model, samples, encoded)
        return _Case(condition, reference, min(get_max_tokens(samples), MAX_TOKENS - 1))

    def measure(self, export_format: Format, int8: bool) -> list[Metric]:
        """Return the validation metrics, and the error rates of the decoder's transcripts."""
        # Only the largest bucket: its 16-token block shares activation scales, the worst case.
        export_format = replace(export_format, decoders="largest")
        steps = build_steps(self.source, self.contract)
        with tempfile.TemporaryDirectory() as name, suppress_native_output():
            directory = Path(name)
            quantization = STEP_CONFIG if int8 else None
            lowering = Lowering(directory, export_format, self.contract, steps, quantization)
            get_exporter(export_format)(lowering)
            graphs = export_format.get_signatures(self.contract)
            engines = {g: export_format.load(directory, self.contract, g, 0) for g in graphs}
            buckets = export_format.get_buckets(self.contract)
            loop = ClosedLoop(
                self.contract, buckets, engines, self.contract.vocab_size, exact=False
            )
            for case in self.cases:
                cross_kv, tokens = case.reference.cross_kv, self._decode_reference(case)
                loop.run_each_bucket(case.reference, "", case.condition, cross_kv, tokens)
            metrics = loop.results.errors[DECODER].get_metrics()
            metrics += measure_channels(loop.results.channels[DECODER])
            if int8 and export_format.name == XNNPACK.name:
                one_step = self.cases[len(self.clips)].reference
                metrics += measure_embedding(
                    self.contract, buckets[DECODER], engines[DECODER], one_step
                )
            texts = [
                self._transcribe(case, Stream(self.contract, buckets, engines.__getitem__))
                for case in self.cases[: len(self.clips)]
            ]
        return metrics + self._compute_error_rates(texts)

    def measure_for_sdk(self) -> list[Metric]:
        """Like `measure`, for the SDK's `decoder_kv` with the real cross-attention KV cache."""
        graphs = SdkGraphs(self.source)
        decoder = graphs.quantize(graphs.default_config)[SDK_DECODER]
        add_sdk_map(decoder, AlignmentHeads(), FRAME_SECONDS)
        engine = OnnxEngine(serialize_model(decoder), optimize=False)
        errors = ErrorAccumulator()
        texts = []
        for case in self.cases:
            stream = SdkStream(self.source.build_sdk_config(), lambda _: engine)
            stream.append_cross_kv(*case.reference.cross_kv)
            tokens = self._decode_reference(case)
            replay_update(stream, tokens, case.reference, errors, case.condition)
            texts.append(self._decode_text(case, stream))
        return errors.get_metrics() + self._compute_error_rates(texts[: len(self.clips)])

    def _compute_error_rates(self, texts: list[str]) -> list[Metric]:
        tokens = map(self._decode_reference, self.cases[: len(texts)])
        expected = list(map(self.source.tokenizer.text, tokens))
        references = [clip.text or "" for clip in self.clips]
        return [
            Metric("words differing", compute_error_rate(expected, texts)),
            Metric("word error rate", compute_error_rate(references, texts)),
            Metric("transformers' word error rate", compute_error_rate(references, expected)),
        ]

    def _decode_reference(self, case: _Case) -> list[int]:
        return case.reference.decode_greedy(case.max_new_tokens, self.contract.vocab_size)

    def _transcribe(self, case: _Case, stream: Stream) -> str:
        stream.append_cross_kv(*case.reference.cross_kv)
        return self._decode_text(case, stream)

    def _decode_text(self, case: _Case, stream: StreamProtocol) -> str:
        decoded = decode_greedily(make_predictor(stream), case.max_new_tokens)
        return self.source.tokenizer.text(decoded.tokens)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("variant")
    parser.add_argument("--audio", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    decoder = RealDecoder(arguments.variant, find_clips(arguments.audio))
    print(f"{len(decoder.clips)} clips of real speech")
    measures = {"Moonshine's SDK, int8": decoder.measure_for_sdk}
    for export_format, int8 in itertools.product((ONNX, XNNPACK), (False, True)):
        title = f"{export_format.name}, {'int8' if int8 else 'float'}"
        measures[title] = partial(decoder.measure, export_format, int8)
    for title, measure in measures.items():
        print(f"\n{title}")
        for metric in measure():
            threshold = f" (threshold {metric.threshold})" if metric.threshold else ""
            print(f"  {metric.key}: {metric.value:.3g}{threshold}", flush=True)


if __name__ == "__main__":
    main()
