"""Regenerate the bundled synthetic clips from sentences.json.

Needs the espeak-ng library, ffmpeg, and `pip install piper-tts onnx`. Neither the package nor its
tests run this.
"""

import ctypes
import ctypes.util
import importlib
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

CLIP_DIRECTORY = Path(__file__).parents[1] / "validate/clips"
SAMPLE_RATE = 22050
PIPER_VOICES = ("en/en_US/john/medium/en_US-john-medium", "en/en_GB/cori/high/en_GB-cori-high")
ESPEAK_VOICES = {"en": "en-us", "zh": "cmn"}
ESPEAK_STYLES = (("", 160), ("+f2", 175), ("+m3", 145))
PIPER_CLIP_COUNT = 8
PAD_SECONDS = 0.2


class Event(ctypes.Structure):
    """espeak_EVENT."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("type", "id", "position", "length", "ms", "sample")),
        ("user_data", ctypes.c_void_p),
        ("detail", ctypes.c_char * 8),
    )


def synthesize_espeak(
    library: Any, text: str, voice: str, speed: int
) -> tuple[np.ndarray, list[Any]]:
    """Return the samples, and each word with the start that the synthesizer reports."""
    blocks = []
    starts = {}

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(Event)
    )
    def receive_samples(samples: Any, count: int, events: Any) -> int:
        blocks.append(np.array(samples[:count] if count else [], np.float32) / 32768)
        for event in events:
            if event.type == 0:
                break
            if event.type == 1 and event.length:
                starts.setdefault(event.position - 1, event.ms / 1000)
        return 0

    library.espeak_SetSynthCallback(receive_samples)
    library.espeak_SetVoiceByName(voice.encode())
    library.espeak_SetParameter(1, speed, 0)
    library.espeak_Synth(text.encode(), len(text.encode()) + 1, 0, 1, 0, 1, None, None)
    audio = np.concatenate(blocks)
    positions = sorted(starts)
    words = []
    for position, next_position in zip(positions, [*positions[1:], len(text)], strict=True):
        start, end = starts[position], starts.get(next_position, len(audio) / SAMPLE_RATE)
        speech_end = (
            np.flatnonzero(np.abs(audio[: int(end * SAMPLE_RATE)]) > 0.005)[-1] / SAMPLE_RATE
        )
        end = speech_end if end - speech_end > 0.08 else end
        word = re.sub(r"[^\w ]", "", text[position:next_position]).strip()
        # espeak-ng joins some short words into one, whose inner boundary is then unknown.
        if word and " " not in word and end > start:
            start, end = round(start + PAD_SECONDS, 3), round(end + PAD_SECONDS, 3)
            words.append({"text": word, "start": start, "end": end})
    return audio, words


def synthesize_piper(text: str, voice: str) -> np.ndarray:
    model, _ = (hf_hub_download("rhasspy/piper-voices", voice + e) for e in (".onnx", ".onnx.json"))
    speaker = importlib.import_module("piper").PiperVoice.load(model)
    return 0.6 * np.concatenate([part.audio_float_array for part in speaker.synthesize(text)])


def save_clip(language: str, name: str, audio: np.ndarray, **fields: Any) -> None:
    directory = CLIP_DIRECTORY / language
    padded = np.pad(audio, int(PAD_SECONDS * SAMPLE_RATE)).astype(np.float32)
    options = f"-v error -y -f f32le -ar {SAMPLE_RATE} -i - -ar 16000 -b:a 32k -bitexact".split()
    command = ["ffmpeg", *options, directory / f"{name}.opus"]
    subprocess.run(command, input=padded.tobytes(), check=True)
    with (directory / "manifest.jsonl").open("a", encoding="utf-8") as manifest:
        row = {"audio": f"{name}.opus", "language": language, **fields}
        manifest.write(json.dumps(row, ensure_ascii=False) + "\n")


def main() -> None:
    library = ctypes.CDLL(ctypes.util.find_library("espeak-ng"))
    library.espeak_Initialize(2, 0, None, 0)
    by_language = json.loads((CLIP_DIRECTORY / "sentences.json").read_bytes())
    for language, sentences in by_language.items():
        (CLIP_DIRECTORY / language).mkdir(exist_ok=True)
        (CLIP_DIRECTORY / language / "manifest.jsonl").write_text("")
        for index, text in enumerate(sentences[:PIPER_CLIP_COUNT] if language == "en" else []):
            voice = PIPER_VOICES[index % len(PIPER_VOICES)]
            speaker = f"synthetic: Piper {Path(voice).name}"
            audio = synthesize_piper(text, voice)
            save_clip(language, f"synthetic-piper-{index:02}", audio, text=text, speaker=speaker)
        for index, text in enumerate(sentences):
            style, speed = ESPEAK_STYLES[index % len(ESPEAK_STYLES)]
            voice = ESPEAK_VOICES.get(language, language) + style
            audio, words = synthesize_espeak(library, text, voice, speed)
            speaker = f"synthetic: espeak-ng {voice}"
            name = f"synthetic-espeak-{index:02}"
            save_clip(language, name, audio, text=text, speaker=speaker, words=words)


if __name__ == "__main__":
    main()
