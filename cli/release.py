"""The commands for catalogs and releases."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .options import Json
from .terminal import print_json, print_line, print_table

CatalogDirectory = Annotated[
    Path, Argument(metavar="DIR", help="One export, or a directory of several.")
]


def catalog_write(
    directory: CatalogDirectory,
    include: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Also list this file or directory of yours. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write DIR/catalog.json. A model that changed after validation is rejected."""
    from ..catalog.catalog import list_files
    from ..catalog.verify import write_catalog
    from ..runtime.files import CATALOG_FILE

    catalog = write_catalog(directory, include=include or ())
    skipped = sorted(set(list_files(directory)) - catalog.paths)
    if as_json:
        print_json(catalog.to_json() | {"left_out": skipped})
        return
    print_line(f"{directory / CATALOG_FILE} lists {len(catalog.files)} files.")
    for path in skipped:
        print_line(f"left out: {path}")
    if skipped:
        print("To release one of these with the export, pass it as --include.")


def catalog_verify(
    directory: CatalogDirectory,
    catalog: Annotated[Path | None, Option(metavar="FILE", help="A catalog outside DIR.")] = None,
    as_json: Json = False,
) -> None:
    """List every changed, missing and unlisted file."""
    from ..catalog.verify import verify

    problems = verify(directory, catalog)
    if as_json:
        print_json({"passed": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        for problem in problems:
            print_line(problem)
        print_line(f"{directory} {'differs from' if problems else 'matches'} its catalog.")
    raise typer.Exit(1 if problems else 0)


def publish(
    directory: CatalogDirectory,
    repo: Annotated[str, Option(metavar="OWNER/NAME", help="The hub repository.")],
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and change nothing.")] = False,
    force: Annotated[
        bool, Option("--force", help="Overwrite another model's files, or edits, on the hub.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Release a validated export to the Hugging Face hub."""
    from ..catalog.publish import publish as release_to_hub
    from ..catalog.summary import format_size

    release = release_to_hub(directory, repo, public, dry_run, force)
    if as_json:
        pinned = release.pinned_catalog and str(release.pinned_catalog)
        print_json(asdict(release) | {"pinned_catalog": pinned})
        return
    steps = [("upload", format_size(size), path) for path, size in release.upload.items()]
    print_table(("Step", "Size", "Path"), steps + [("delete", "", path) for path in release.delete])
    if release.creates:
        print(f"{'Would create' if dry_run else 'Created'} {release.repo} ({release.creates}).")
    if dry_run:
        print("Dry run: nothing was uploaded.")
    else:
        print_line(f"Released {release.repo}@{release.commit}")
        print_line(f"Pinned catalog: {release.pinned_catalog}")


def download(
    release: Annotated[str, Argument(metavar="OWNER/NAME[@REVISION]", help="A published release.")],
    variant: Annotated[str | None, Option(metavar="NAME", help="Only this export.")] = None,
    engine: Annotated[
        str | None,
        Option(metavar="NAME", help="Only the files for onnxruntime, executorch or coreml."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output directory.  [default: NAME]")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace other content in --out.")] = False,
    as_json: Json = False,
) -> None:
    """Download a release and verify it."""
    from ..catalog.download import download as fetch_release

    directory, catalog = fetch_release(release, out, variant, engine, force)
    if as_json:
        print_json({"folder": str(directory), "catalog": catalog.to_json()})
    else:
        print_line(
            f"{directory}: {len(catalog.files)} verified files of {catalog.repo}@{catalog.revision}"
        )
