"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..runtime.streaming.formats import ENGINE_FORMATS

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ExportDirectory = Annotated[Path, Argument(metavar="DIR", help="An export directory.")]
VariantName = Annotated[
    str,
    Argument(
        metavar="VARIANT", help="Such as tiny-en: see `list`. With --checkpoint, any SIZE-LANGUAGE."
    ),
]
Checkpoint = Annotated[
    str | None,
    Option(metavar="SOURCE", help="Your model: a directory, or OWNER/NAME[@REVISION] on the hub."),
]
Weights = Annotated[
    str | None,
    Option(metavar="SOURCE", help="PyTorch weights, for a checkpoint with only quantized graphs."),
]
Out = Annotated[Path, Option(metavar="DIR", help="The parent directory of the exports.")]
CheckAudio = Annotated[
    list[Path] | None,
    Option(metavar="PATH", help="Validation audio: file, directory or manifest. May be repeated."),
]
LicenseFile = Annotated[
    Path | None, Option("--license", metavar="FILE", help="The text of the model's licence.")
]
LicenseId = Annotated[
    str | None,
    Option(metavar="ID", help="A fine-tune's licence, such as cc-by-4.0.  [default: its card's]"),
]
BaseModel = Annotated[
    str | None,
    Option(metavar="OWNER/NAME", help="The hub model that a fine-tune was trained from."),
]
Language = Annotated[
    str | None,
    Option(metavar="CODE", help="A fine-tune's language, such as de.  [default: its card's]"),
]
Name = Annotated[
    str | None,
    Option("--name", metavar="NAME", help="Directory name and card title.  [default: VARIANT]"),
]
Force = Annotated[
    bool, Option("--force", help="Replace another source's export. Your files are backed up.")
]
Choices = Annotated[
    Path | None,
    Option(metavar="CATALOG", help="Reuse the alignment heads and precisions in this catalog."),
]
EngineName = Annotated[
    str,
    Option(
        metavar="NAME",
        help=f"The runtime, for a streaming export: {' or '.join(ENGINE_FORMATS)}.",
        autocompletion=lambda: list(ENGINE_FORMATS),
    ),
]
Track = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The audio track.  [default: the one in the model's language]"),
]
RecordedCheckpoint = Annotated[
    str | None, Option(metavar="SOURCE", help="The export's source, if it is a local directory.")
]
Threads = Annotated[int, Option(min=0, metavar="N", help="Thread count; 0 is one per core.")]
