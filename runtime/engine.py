"""The one interface through which every exported graph is run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

# streaming/formats.py imports this module, and `--help` must not pay for importing numpy.
if TYPE_CHECKING:
    import numpy as np

Tensors = Mapping[str, "np.ndarray"]
# A weight matmul's precision. "int8" has one activation scale per tensor, and "int8-rows" one per
# token, for inputs whose rows differ greatly in magnitude.
Precision = Literal["int8", "int8-rows", "float"]


@dataclass(frozen=True)
class TensorSpec:
    """The name and type of a graph input or output. Dynamic dimensions are strings or None."""

    name: str
    dtype: str
    shape: tuple[Any, ...]


# A graph's inputs and outputs, in order.
Signature = tuple[list[TensorSpec], list[TensorSpec]]


def describe_signature(signature: Signature) -> dict[str, Any]:
    """Serialize `signature` for config.json."""
    inputs, outputs = signature
    return {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}


class Engine(Protocol):
    """One loaded graph on one runtime."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def run(self, feed: Tensors) -> dict[str, "np.ndarray"]:
        """Return every output by name. Entries that the graph does not declare are ignored."""
        ...


class HookedEngine:
    """An engine that calls `hook(feed, outputs)` after each run."""

    def __init__(self, engine: Engine, hook: Callable[[Tensors, Tensors], None]) -> None:
        self.inputs = engine.inputs
        self.outputs = engine.outputs
        self._engine = engine
        self._hook = hook

    def run(self, feed: Tensors) -> dict[str, "np.ndarray"]:
        result = self._engine.run(feed)
        self._hook(feed, result)
        return result
