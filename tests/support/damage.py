"""Corrupting the weights in saved files, as a disk error or a faulty pass would."""

import contextlib

import numpy as np

from moonshine_export.graph.dataflow import get_constant, list_constants
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.validate.weights.stored import is_structural


def load_weights(graph):
    """Return a graph's weights by name. Shapes, masks and scalars are excluded."""
    arrays = {value.name: get_constant(value) for value in list_constants(load_graph(graph))}
    return {
        name: array
        for name, array in arrays.items()
        if array.size > 1 and (array.dtype.itemsize == 1 or not is_structural(array))
    }


@contextlib.contextmanager
def corrupt_weight(files, array, selection, factor):
    """Multiply `array[selection]` by `factor` in each of `files` that has it. Restore on exit."""
    corrupted = array.copy()
    corrupted[selection] = (corrupted[selection] * factor).astype(array.dtype)
    old, new = array.tobytes(), corrupted.tobytes()
    assert old != new
    contents = {file: file.read_bytes() for file in files}
    originals = {file: content for file, content in contents.items() if old in content}
    assert originals
    try:
        for file, content in originals.items():
            file.write_bytes(content.replace(old, new))
        yield
    finally:
        for file, content in originals.items():
            file.write_bytes(content)


def choose_corruption(weights, rng):
    """Choose a nonzero row, tile or scale. Return its name, its slice and a factor of 0 or 0.5."""
    while True:
        name = rng.choice(sorted(weights))
        array = weights[name]
        index = rng.randrange(len(array))
        # A matrix is stored with its outputs as rows or as columns.
        is_column = array.ndim == 2 and rng.random() < 0.5
        rows = np.s_[index : index + 1]
        selection = np.s_[:, rng.randrange(array.shape[1])] if is_column else rows
        if array[selection].any():
            return name, selection, rng.choice([0, 0.5])
