"""Adding attention outputs to a decoder file, and validating the result before committing it."""

import gc
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..graph.onnx_file import EXTERNAL_BYTES, serialize_model
from ..graph.ort_file import load_graph, save_ort
from ..runtime.attention.layout import ATTENTION_PREFIX
from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import open_output
from ..surgery.passes.splice import ExposeCrossAttention
from ..validate.graphs.splice_check import SpliceCheck


@dataclass(frozen=True)
class SpliceResult:
    outputs: list[str]
    added: list[str]
    branches: int
    bytes_before: int
    bytes_after: int


def splice_file(
    decoder: Path, output: Path, layers: Sequence[int] | None = None, force: bool = False
) -> SpliceResult:
    """Write `output` as .onnx or .ort, by its extension. The decoder's file is never changed."""
    if output.suffix.lower() not in (".onnx", ".ort"):
        raise UsageError(f"Cannot write {output.name}. Name the output .onnx or .ort.")
    if output.exists() and decoder.exists() and output.samefile(decoder):
        raise UsageError("The output is the input, which is never changed. Choose another name.")
    if output.exists() and not force:
        raise MoonshineError(f"{output} exists. Choose another name, or replace it with --force.")
    model = load_graph(decoder)
    size = decoder.stat().st_size + model.meta.get(EXTERNAL_BYTES, 0)
    before = [f"{value.name}" for value in model.graph.outputs]
    ExposeCrossAttention(layers)(model)
    after = [f"{value.name}" for value in model.graph.outputs]
    check = SpliceCheck(decoder, model)

    with open_output(output) as temp_path:
        if after == before and output.suffix == decoder.suffix and size == decoder.stat().st_size:
            shutil.copyfile(decoder, temp_path)
        elif output.suffix.lower() == ".ort":
            save_ort(model, temp_path)
        else:
            temp_path.write_bytes(serialize_model(model))
        # Graphs have reference cycles, so only gc.collect() frees the weights before the check.
        del model
        gc.collect()
        if error := check.find_error(temp_path):
            raise MoonshineError(
                f"The spliced decoder failed its check, so nothing was written: {error}. "
                "`moonshine-export inspect` shows the graph's inputs and outputs."
            )
    names = [name for name in after if name.startswith(ATTENTION_PREFIX)]
    return SpliceResult(names, after[len(before) :], len(check.calls), size, output.stat().st_size)
