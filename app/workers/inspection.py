"""Checks that an upload is a whole model, before anything of it is stored."""

from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from app.compiler import source
from app.compiler.extent import Extent, check_extent
from app.workers.messages import Inspected


def inspect(files: source.ModelFiles, most: Extent) -> Inspected:
    model = source.read_model(files)
    check_extent(model, most)
    names = _match(source.external_locations(model), set(files.external))
    located = replace(files, external={at: files.external[name] for at, name in names.items()})
    for tensor in source.external_tensors(model):
        source.external_bytes(located, tensor)
    return Inspected(source.read_signature(model), names)


def _match(locations: list[str], uploaded: set[str]) -> dict[str, str]:
    """curl and browsers send a file's name without its folder, so that serves where it is clear."""
    paths = {location: PurePosixPath(location) for location in locations}
    namesakes = Counter(path.name for path in set(paths.values()))
    names = {}
    for location, path in paths.items():
        candidates = [location, str(path), *([path.name] if namesakes[path.name] == 1 else [])]
        if found := [name for name in candidates if name in uploaded]:
            names[location] = found[0]
    return names
