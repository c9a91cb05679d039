"""Put an imported model's MLIR and archive beside an output, and never in the place of a file of the user's."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from specmgr.core.errors import printable
from specmgr.core.files import StrPath, inherited_mode, is_same_file, replacing
from specmgr.model.importers import ImportedModel, file_digest

# The checksums tell a file that is as specmgr wrote it from one that has been edited or replaced since.
_HEADER = """\
// Imported by specmgr from {origin}
// sha256 of what follows: {body}
// sha256 of its archive: {archive}
"""
_HEADER_PATTERN = re.compile(_HEADER.format(origin="(.*)", body=r"(\w+)", archive=r"(\w+)").encode())


def keep_import(model: ImportedModel, output: Path, inputs: Collection[str] = ()) -> tuple[Path, Path | None]:
    """Write `NAME.imported.mlir` and `NAME.imported.irpa`, or `NAME.imported2...` and so on if those are taken.

    NAME is the output's. An earlier import of the same model is replaced, unless it has been edited or its
    archive is one of the run's `inputs`.
    """
    if output.exists() and not output.is_file():  # It is /dev/null or a pipe.
        output = Path(Path(model.name).name)
    base = output.with_name(output.stem.removesuffix(".spec"))
    origin = printable(os.path.relpath(model.files[0], base.parent) if model.files else model.name)
    body = model.read()
    header = _HEADER.format(origin=origin, body=_sha256(body), archive=model.archive_digest or "none")
    for number in itertools.chain([""], itertools.count(2)):
        mlir, archive = (base.with_name(f"{base.name}.imported{number}{end}") for end in (".mlir", ".irpa"))
        is_input = any(is_same_file(archive, file) for file in inputs)
        if _may_write(model, origin, mlir, archive, is_input):
            break
    # The archive goes first. If the run ends in between, the next finds the new archive and finishes the job.
    # A file that is already right is left alone, since a build system goes by its time.
    sources = model.sources
    if model.archive and not _is_current(archive, model.archive_digest, sources):
        # With a link, a user who wrote to one output's archive would change all the others.
        with model.archive.open("rb") as cached, replacing(archive, sources) as file:
            shutil.copyfileobj(cached, file)
    if not _is_current(mlir, _sha256(text := header.encode() + body), sources):
        with replacing(mlir, sources) as file:
            file.write(text)
    return mlir, archive if model.archive else None


def _is_current(path: Path, digest: str | None, sources: Sequence[StrPath]) -> bool:
    """Whether a file has this content, shares it with no other name, and is no more readable than its sources."""
    if not path.exists() or (status := path.stat()).st_nlink > 1:
        return False
    return not status.st_mode & 0o044 & ~inherited_mode(path, sources) and file_digest(path) == digest


def _may_write(model: ImportedModel, origin: str, mlir: Path, archive: Path, is_input: bool) -> bool:
    """Whether these two names are free, or hold an import that may be replaced."""
    if any(os.path.lexists(path) and (path.is_symlink() or not path.is_file()) for path in (mlir, archive)):
        return False
    replaceable = {model.archive_digest}
    if mlir.exists():
        found = _HEADER_PATTERN.match(text := mlir.read_bytes())
        if not found or found[2].decode() != _sha256(body := text[found.end() :]):
            return False
        is_same = body == model.read() and found[3].decode() == (model.archive_digest or "none")
        if not is_same and (is_input or found[1] != origin.encode()):
            return False
        replaceable.add(found[3].decode())
    if not (model.archive and archive.exists()):
        return True
    return file_digest(archive) in replaceable


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
