"""Read what users give us, and write results so that a failure loses nothing."""

import codecs
import itertools
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from specmgr.core.errors import InputError, SpecmgrError

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """MLIR text or bytecode. A file is read by the process that parses it, since models can be huge."""

    name: str
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def open(cls, path: StrPath) -> "Source":
        """Name a file, or standard input for `-`."""
        name = os.fspath(path)
        if name == "-":
            return cls("<stdin>", sys.stdin.buffer.read())
        source = cls(name)
        # A pipe can be read only once, and a missing file should fail here rather than in a worker.
        return source if Path(name).is_file() else cls(name, source.read())

    def read(self, size: int = -1) -> bytes:
        """Return the content without its byte-order mark, which MLIR's lexer rejects."""
        if self.content is not None:
            return (self.content if size < 0 else self.content[:size]).removeprefix(codecs.BOM_UTF8)
        try:
            with Path(self.name).open("rb") as file:
                return file.read(size).removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from error


def check_output(
    output: StrPath, others: Iterable[StrPath], advice: str = "choose another name with -o"
) -> None:
    """Refuse, before any work is done, an output that cannot be written or that is one of the `others`."""
    path = file_path(output)
    if path.is_dir():
        raise InputError(f"the output {path} is a folder; name a file")
    if path.exists() and not path.is_file():  # It is /dev/null or a pipe.
        return
    if not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if any(is_same_file(path, other) for other in others):
        raise InputError(f"the output {path} is also an input or another output; {advice}")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def file_path(name: StrPath) -> Path:
    """Refuse a name that ends in a slash, which `Path` would drop."""
    if os.fspath(name).endswith(("/", "/.")):
        raise InputError(f"the output {name} is a folder; name a file")
    return Path(name)


def is_same_file(one: StrPath, other: StrPath) -> bool:
    """Whether two names lead to one file, even if it does not exist yet."""
    both_exist = Path(one).exists() and Path(other).exists()
    return Path(one).samefile(other) if both_exist else os.path.realpath(one) == os.path.realpath(other)


def unused_name(path: Path) -> Path:
    """Return the path if nothing is there, or else the first such of `PATH.2`, `PATH.3` and so on."""
    names = itertools.chain(
        [path], (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    )
    return next(name for name in names if not os.path.lexists(name))


def write_atomically(path: StrPath, content: str | bytes) -> None:
    """Replace the file whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    final = Path(path)
    try:
        if final.exists() and not final.is_file():  # /dev/null or a pipe must not be replaced.
            final.write_bytes(data)
        else:
            _replace(final.resolve(), data)
    except OSError as error:
        raise SpecmgrError(f"cannot write {final}: {error.strerror}") from error


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".specmgr-{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
