"""Fast, validated exports of Moonshine speech-to-text models.

Each name is imported lazily, so transcription does not import PyTorch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# ONNX Runtime and huggingface_hub read these at import, which any dependency may trigger.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from .catalog.download import download
    from .catalog.publish import publish
    from .catalog.verify import verify
    from .evaluation import evaluate
    from .export.attention.pipeline import export_attention
    from .export.finishing import ExportOptions, Outcome
    from .export.recheck import check_export
    from .export.recovery import recover_model
    from .export.streaming.pipeline import export_streaming
    from .runtime.audio import audio_blocks, load_audio
    from .runtime.errors import MoonshineError
    from .runtime.opening import open_export
    from .runtime.streaming.live import LiveTranscriber
    from .runtime.text.words import Chunk, Transcript
    from .runtime.transcript import transcribe_long
    from .runtime.transcript.forced_alignment import align_text
    from .runtime.transcript.options import TranscriptionOptions

__all__ = [
    "Chunk",
    "ExportOptions",
    "LiveTranscriber",
    "MoonshineError",
    "Outcome",
    "Transcript",
    "TranscriptionOptions",
    "align_text",
    "audio_blocks",
    "check_export",
    "download",
    "evaluate",
    "export_attention",
    "export_streaming",
    "load_audio",
    "open_export",
    "publish",
    "recover_model",
    "transcribe_long",
    "verify",
]

_MODULES = {
    "evaluate": "evaluation",
    "recover_model": "export.recovery",
    "download": "catalog.download",
    "publish": "catalog.publish",
    "verify": "catalog.verify",
    "export_attention": "export.attention.pipeline",
    "ExportOptions": "export.finishing",
    "Outcome": "export.finishing",
    "check_export": "export.recheck",
    "export_streaming": "export.streaming.pipeline",
    "audio_blocks": "runtime.audio",
    "load_audio": "runtime.audio",
    "MoonshineError": "runtime.errors",
    "open_export": "runtime.opening",
    "LiveTranscriber": "runtime.streaming.live",
    "Chunk": "runtime.text.words",
    "Transcript": "runtime.text.words",
    "transcribe_long": "runtime.transcript",
    "align_text": "runtime.transcript.forced_alignment",
    "TranscriptionOptions": "runtime.transcript.options",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
