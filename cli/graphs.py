"""The commands that work on any graph."""

import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..runtime.errors import UsageError
from .options import Json
from .terminal import print_json, print_line, print_table


def splice(
    decoder: Annotated[Path, Argument(metavar="DECODER", help="An .onnx or .ort decoder.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .onnx or .ort file to write.")
    ],
    layers: Annotated[
        str | None,
        Option(metavar="LIST", help="The layers to expose, such as 0,3-5.  [default: all]"),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Add attention outputs to any model's ONNX decoder."""
    from ..export.splicing import splice_file

    result = splice_file(decoder, output, None if layers is None else parse_layers(layers), force)
    if as_json:
        print_json(asdict(result))
        return
    print_line(f"{output}: added {', '.join(result.added) or 'nothing; all were there already'}")
    suffix = " in both branches" if result.branches > 1 else ""
    print(
        f"The original outputs are bit-identical{suffix}. "
        f"Size: {result.bytes_after / result.bytes_before - 1:+.2%}."
    )


def parse_layers(text: str) -> list[int]:
    layers = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text).strip(", ")):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        indices = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not indices:
            raise UsageError(f"--layers must be a list such as 0,3-5, got {part!r}.")
        layers += indices
    return layers


def inspect(
    path: Annotated[Path, Argument(metavar="PATH", help="A graph or an export directory.")],
    against: Annotated[
        Path | None, Option(metavar="PATH", help="Show the differences from this path.")
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="NUMBER", help="Max error to ignore with --against.")
    ] = 0.0,
    as_json: Json = False,
) -> None:
    """Show a graph's contents, and which clients load it."""
    from ..validate.graphs.diff import compare_paths
    from ..validate.graphs.inspection import inspect_path

    result = compare_paths(path, against, tolerance) if against else inspect_path(path)
    if as_json:
        print_json(result)
    elif against:
        for name, changes in result.items():
            _print_changes(name, changes)
    else:
        for name, graph in result["graphs"].items():
            _print_graph(name, graph)
        errors = result["loads"].items()
        rows = [(client, f"no: {error}" if error else "yes") for client, error in errors]
        print_table(("Loads in", ""), rows)


def _print_graph(name: str, graph: dict[str, Any]) -> None:
    from ..catalog.summary import build_tensor_rows, format_size

    opsets = ", ".join(f"{domain} {version}" for domain, version in graph["opsets"].items())
    counts = f"inputs: {len(graph['inputs'])}, outputs: {len(graph['outputs'])}"
    print_line(f"{name}: {format_size(graph['size'])}, {counts}, opsets: {opsets}")
    print_table(("", "Tensor", "Type", "Shape"), build_tensor_rows(graph))
    _print_list("Operators", [f"{name}\u00a0{count}" for name, count in graph["operators"].items()])
    for title, key in (("Bytes", "bytes"), ("Largest", "largest_tensors")):
        _print_list(title, [f"{part} {format_size(size)}" for part, size in graph[key].items()])
    print()


def _print_changes(name: str, changes: dict[str, Any]) -> None:
    print_line(name)
    for part in ("inputs", "outputs", "tensors"):
        for change_type, names in changes[part].items():
            items = [*names[:6], f"{len(names) - 6} more"] if len(names) > 6 else names
            _print_list(f"{part.capitalize()} {change_type}", items)
    _print_list("Operators", [f"{op}\u00a0{delta:+}" for op, delta in changes["operators"].items()])
    for run in changes["runs"]:
        context = f"In the {run['branch']} branch" if run["branch"] else "On the same inputs"
        if first := run["first_difference"]:
            is_same_shape = first["shapes"][0] == first["shapes"][1]
            detail = f"by {first['deviation']:.3g}" if is_same_shape else "in shape"
            tensor = f"{first['tensor']} ({first['operator']})"
            print_line(f"{context}, {tensor} differs first, {detail}.")
        else:
            print(f"{context}, none of {run['shared_tensors']} shared tensors differs.")


def _print_list(title: str, items: list[str]) -> None:
    if items:
        text = textwrap.fill(
            f"{title}: {', '.join(items)}", 100, subsequent_indent="  ", break_long_words=False
        )
        for line in text.splitlines():
            print_line(line.replace("\u00a0", " "))
