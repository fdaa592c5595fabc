"""Loading an export of any target as a Recognizer."""

from pathlib import Path
from typing import Any

from .attention.model import MoonshineAttention
from .decoding import Recognizer
from .errors import MoonshineError, UsageError
from .files import CATALOG_FILE, CONFIG_FILE, AnyPath, read_json
from .targets import find_target
from .text.tokenizer_json import open_tokens
from .text.tokens import Tokens


def is_streaming(directory: Path) -> bool:
    if not directory.is_dir():
        raise MoonshineError(f"{directory} is not a directory. Pass the export before the audio.")
    config_path = directory / CONFIG_FILE
    return config_path.is_file() and read_json(config_path).get("kind") == "streaming"


def open_export(folder: AnyPath, engine: str = "onnxruntime", threads: int = 0) -> Recognizer:
    """Load the attention bundle or streaming export in `folder`. `threads=0` is one per core."""
    model = find_export(folder, engine, threads)
    model.load()
    return model


def find_export(directory: AnyPath, engine: str = "onnxruntime", threads: int = 0) -> Recognizer:
    """Like `open_export`, but load the graphs lazily, so long audio does not load them twice."""
    directory = Path(directory)
    is_streaming_export = is_streaming(directory)
    runtime_config = read_runtime_config(directory)
    if is_streaming_export and not runtime_config.get("client"):
        from .streaming.model import StreamingModel

        return StreamingModel(directory, engine, threads)
    if engine != "onnxruntime":
        raise UsageError(f"{directory} runs on ONNX Runtime only. Omit --engine.")
    if is_streaming_export:
        from .streaming.sdk_model import SdkModel

        return SdkModel(directory, threads)
    if runtime_config.get("client"):
        return ClientModel(directory, runtime_config, threads)
    return MoonshineAttention(directory, threads)


class ClientModel(MoonshineAttention):
    def __init__(self, directory: Path, runtime_config: dict[str, Any], threads: int = 0) -> None:
        client = runtime_config["client"]
        if not (target := find_target("fast", client=client)):
            raise MoonshineError(
                f"{directory} is for the unknown client {client!r}. Update moonshine-export."
            )
        self.layout = target.layout
        self._runtime_config = runtime_config
        super().__init__(directory, threads)

    def _read_config(self) -> dict[str, Any]:
        return self._runtime_config

    def _read_tokens(self, path: Path) -> Tokens:
        return open_tokens(path)


def read_runtime_config(directory: Path) -> dict[str, Any]:
    """Read the runtime config from config.json or, if a client owns that file, from the catalog."""
    config = read_json(directory / CONFIG_FILE) if (directory / CONFIG_FILE).is_file() else {}
    if "model_type" not in config or not (directory / CATALOG_FILE).is_file():
        return config
    exports = read_json(directory / CATALOG_FILE).get("exports")
    record = exports.get(".") if isinstance(exports, dict) else None
    runtime_config = record.get("facts") if isinstance(record, dict) else None
    return runtime_config if isinstance(runtime_config, dict) else config
