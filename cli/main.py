"""The `moonshine-export` program. Commands import their dependencies lazily, for a fast start."""

from typing import Annotated, Any

import typer

from .. import __version__
from ..runtime.errors import report_errors
from . import bench, evaluate, export, graphs, release, transcribe
from .terminal import set_up_output

_TYPER_SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}
app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]}, **_TYPER_SETTINGS)

app.command()(export.attention)
app.command()(export.streaming)
app.command()(export.check)
app.command()(export.recover)
app.command()(transcribe.transcribe)
app.command()(transcribe.align)
app.command()(transcribe.calibrate)
app.command()(evaluate.evaluate)
app.command()(bench.bench)
app.command()(graphs.splice)
app.command()(graphs.inspect)
catalog = typer.Typer(help="Write or verify the SHA256 catalog of a directory.", **_TYPER_SETTINGS)
catalog.command("write")(release.catalog_write)
catalog.command("verify")(release.catalog_verify)
app.add_typer(catalog, name="catalog")
app.command()(release.publish)
app.command()(release.download)
app.command("list")(export.list_variants)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"moonshine-export {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Turn Moonshine speech-to-text checkpoints into fast, validated files for apps."""


def main() -> None:
    set_up_output()
    with report_errors():
        app(prog_name="moonshine-export")
