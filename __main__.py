"""`python -m moonshine_export`."""

from .cli.main import main

main()
