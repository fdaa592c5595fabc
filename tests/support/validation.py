"""Running a target's checks outside an export job, and comparing stored records."""

from moonshine_export.catalog.schema import BuildOptions
from moonshine_export.export.registry import create_validator
from moonshine_export.validate.streaming.references import References


def check_bundle(directory, profile, reference, client=None):
    return create_validator(reference, BuildOptions(profile, client=client)).run(directory)


def create_streaming_validator(source, contract, int8=False, client=None):
    options = BuildOptions(contract=contract, int8=int8, client=client)
    return create_validator(References(source, (), with_augmentations=int8), options)


def is_contained(old, new):
    """Return whether `new` has every key of `old` with its value, recursively. It may add keys."""
    if isinstance(old, dict):
        return all(key in new and is_contained(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_contained, old, new, strict=True))
    return old == new
