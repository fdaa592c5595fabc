"""A minimal decoding loop: default sessions, every output fetched, one token per call.

Run as a program, it prints the client drivers' JSON lines, so whole processes can be compared.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np

from ..runtime.attention.layout import BRANCH_INPUT, MIN_SAMPLES
from ..runtime.audio import load_audio
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.onnx_engine import import_onnxruntime
from ..runtime.text.tokenizer_json import open_tokens
from ..runtime.text.tokens import BOS_ID, EOS_ID, compute_max_new_tokens
from ..runtime.transcript.options import DEFAULT_CHUNK_SECONDS
from ..runtime.transcript.published import split_into_windows
from .timing import to_megabytes


class PlainLoop:
    def __init__(
        self, encoder: Path, decoder: Path, tokens_path: Path, threads: int, token_rate: float
    ) -> None:
        self.token_rate = token_rate
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        self.encoder, self.decoder = (
            runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            for path in (encoder, decoder)
        )
        self.tokens = open_tokens(tokens_path)
        self.encoder_inputs = [entry.name for entry in self.encoder.get_inputs()]
        self.inputs = {entry.name: entry.shape for entry in self.decoder.get_inputs()}
        self.outputs = [entry.name for entry in self.decoder.get_outputs()]

    def transcribe(self, samples: np.ndarray) -> str:
        windows = (window for _, window in split_into_windows([samples], DEFAULT_CHUNK_SECONDS))
        return " ".join(
            self._decode_window(window[None]) for window in windows if len(window) >= MIN_SAMPLES
        )

    def _decode_window(self, audio: np.ndarray) -> str:
        ones = np.ones(audio.shape, np.int64)
        feed = {"input_values": audio, "attention_mask": ones, "encoder_attention_mask": ones}
        encoder_feed = {name: feed[name] for name in self.encoder_inputs}
        feed["encoder_hidden_states"] = self.encoder.run(None, encoder_feed)[0]
        cache_names = [name for name in self.inputs if name.startswith("past_key_values.")]
        _, num_heads, _, head_dim = self.inputs[cache_names[0]]
        feed |= dict.fromkeys(cache_names, np.zeros((1, num_heads, 0, head_dim), np.float32))
        attention_names = [name for name in self.outputs if name.startswith("cross_attentions.")]
        tokens = [BOS_ID]
        attention_weights = []
        for step in range(compute_max_new_tokens(audio.size / SAMPLE_RATE, self.token_rate)):
            feed |= {"input_ids": np.array([tokens[-1:]]), BRANCH_INPUT: np.array([step > 0])}
            values = self.decoder.run(self.outputs, {name: feed[name] for name in self.inputs})
            result = dict(zip(self.outputs, values, strict=True))
            tokens.append(int(result["logits"][0, -1, : len(self.tokens)].argmax()))
            if attention_names:
                attention_weights.append(
                    np.stack([result[name][0, :, -1] for name in attention_names])
                )
            if tokens[-1] == EOS_ID:
                break
            for name in cache_names:
                if step == 0 or ".decoder." in name:
                    feed[name] = result[name.replace("past_key_values", "present")]
        return self.tokens.text(tokens)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("encoder", "decoder", "tokens"):
        parser.add_argument(name, type=Path)
    parser.add_argument("audio", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens-per-sec", type=float, required=True)
    arguments = parser.parse_args()
    waveforms = [load_audio(path) for path in arguments.audio]
    import_onnxruntime()
    runtime_megabytes = _get_peak_megabytes()
    paths = (arguments.encoder, arguments.decoder, arguments.tokens)
    loop = PlainLoop(*paths, arguments.threads, arguments.tokens_per_sec)
    for samples in waveforms:
        start = time.perf_counter()
        text = loop.transcribe(samples)
        seconds = time.perf_counter() - start
        megabytes = _get_peak_megabytes() - runtime_megabytes
        print(json.dumps({"text": text, "seconds": seconds, "megabytes": megabytes}))


def _get_peak_megabytes() -> float:
    return to_megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    main()
