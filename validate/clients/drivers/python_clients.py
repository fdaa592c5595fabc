"""The program that runs the Python clients. Each loader imports its client."""

import json
import math
import os
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Transcribe = Callable[[np.ndarray], dict[str, Any]]
SAMPLE_RATE = 16000
_FORCE_UPDATE = 1


def main() -> None:
    request, files = json.loads(sys.argv[1]), sys.argv[2:]
    loaders = {"sherpa": load_sherpa, "useful": load_useful, "voice": load_voice}
    try:
        transcribe = loaders[request["client"]](request)
        for file in files:
            with wave.open(file) as wav:
                pcm = np.frombuffer(wav.readframes(wav.getnframes()), "<i2")
            samples = pcm / np.float32(32768)
            start_time = time.perf_counter()
            result = transcribe(samples)
            print(json.dumps(result | {"seconds": time.perf_counter() - start_time}), flush=True)
    except Exception as error:  # each client has its own exception types
        sys.exit(f"{type(error).__name__}: {error}")


def load_sherpa(request: dict[str, Any]) -> Transcribe:
    from sherpa_onnx import OfflineRecognizer

    names = ("encoder_model.ort", "decoder_model_merged.ort", "tokens.txt")
    encoder, decoder, tokens = (str(Path(request["folder"], name)) for name in names)
    recognizer = OfflineRecognizer.from_moonshine_v2(encoder, decoder, tokens, request["threads"])

    def transcribe(samples: np.ndarray) -> dict[str, Any]:
        stream = recognizer.create_stream()
        stream.accept_waveform(SAMPLE_RATE, samples)
        recognizer.decode_stream(stream)
        return {"text": stream.result.text}

    return transcribe


def load_useful(request: dict[str, Any]) -> Transcribe:
    """useful-moonshine-onnx has no thread count setting, and uses every core."""
    from moonshine_onnx import MoonshineOnnxModel
    from tokenizers import Tokenizer

    model = MoonshineOnnxModel(models_dir=request["folder"], model_name=request["size"])
    tokenizer = Tokenizer.from_file(str(Path(request["folder"], "tokenizer.json")))

    def transcribe(samples: np.ndarray) -> dict[str, Any]:
        max_new_tokens = math.ceil(len(samples) / SAMPLE_RATE * request["tokens_per_second"])
        (tokens,) = model.generate(samples[None], max_len=max_new_tokens)
        return {"text": tokenizer.decode(tokens)}

    return transcribe


def load_voice(request: dict[str, Any]) -> Transcribe:
    from moonshine_voice import ModelArch, Transcriber

    # It uses either one thread or every core.
    if request["threads"] == 1:
        os.environ["MOONSHINE_ORT_SINGLE_THREAD"] = "1"
    options = {
        "max_tokens_per_second": str(request["tokens_per_second"]),
        "word_timestamps": str(request["word_times"]).lower(),
        "return_audio_data": "false",
    }
    if request["whole"]:
        options["vad_threshold"] = "0"
    options |= dict(request["options"])
    arch = ModelArch[request["size"].upper()]
    transcriber = Transcriber(request["folder"], arch, options=options)

    def run_streaming(samples: np.ndarray) -> Any:
        # By default it updates less often for a slower model, which would hide that model's cost.
        stream = transcriber.create_stream(update_interval=math.inf)
        stream.start()
        for start in range(0, len(samples), SAMPLE_RATE // 2):
            stream.add_audio(samples[start : start + SAMPLE_RATE // 2].tolist(), SAMPLE_RATE)
            stream.update_transcription(_FORCE_UPDATE)
        return stream.stop()

    def run_offline(samples: np.ndarray) -> Any:
        return transcriber.transcribe_without_streaming(samples.tolist(), SAMPLE_RATE)

    def transcribe(samples: np.ndarray) -> dict[str, Any]:
        lines = (run_streaming if request["live"] else run_offline)(samples).lines
        words = [(w.word, w.start, w.end) for line in lines for w in line.words or ()]
        return {"text": " ".join(line.text for line in lines), "words": words}

    return transcribe


if __name__ == "__main__":
    main()
