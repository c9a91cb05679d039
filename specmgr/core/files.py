"""Read what users give us, and write results so that a failure loses nothing."""

import codecs
import contextlib
import errno
import functools
import itertools
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import platformdirs

from specmgr.core.errors import InputError, SpecmgrError

StrPath = str | os.PathLike[str]

_LEAST_TEMPORARY_BYTES = 8 << 20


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


def kept_path(output: Path) -> Path:
    """Return the folder that holds what an output has replaced, each time in a folder with a new number."""
    return output.with_name(output.name.removesuffix(".mlir") + ".old")


def keep_copies(output: Path, files: Iterable[Path]) -> Path:
    """Copy files that are about to be replaced to a new folder of the output's `kept_path`, and return that."""
    parent = kept_path(output)
    folder = next(path for number in itertools.count(1) if not os.path.lexists(path := parent / str(number)))
    try:
        folder.mkdir(parents=True)
        for file in files:
            shutil.copy2(file, folder / file.name)
    except OSError as error:
        raise SpecmgrError(f"cannot keep {output} in {folder}, so it stays: {error.strerror}") from error
    return folder


def write_keeping(path: Path, content: bytes) -> Path | None:
    """Write a user's output. If that replaces other content, return where a copy of the old file is kept."""
    kept = None
    if path.is_file() and (size := path.stat().st_size):
        if size == len(content) and path.read_bytes() == content:
            path.touch()  # A build system goes by its time.
            return None
        kept = keep_copies(path, [path]) / path.name
    write_atomically(path, content)
    return kept


def write_atomically(path: StrPath, content: str | bytes) -> None:
    """Replace the file whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    final = Path(path)
    if final.exists() and not final.is_file():  # /dev/null or a pipe must not be replaced.
        with _writing(final):
            final.write_bytes(data)
    else:
        with replacing(final) as file:
            file.write(data)


@contextlib.contextmanager
def replacing(path: Path, sources: Iterable[StrPath] = ()) -> Iterator[BinaryIO]:
    """Yield a file that takes the path's place once it is whole. It is no more readable than the `sources`."""
    final = path.resolve()
    draft = final.with_name(f".specmgr-{uuid.uuid4().hex}")
    with _writing(path):
        try:
            mode = inherited_mode(final, sources)
            with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                if final.exists():
                    draft.chmod(stat.S_IMODE(final.stat().st_mode) & (mode | 0o111))
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)


def inherited_mode(path: Path, sources: Iterable[StrPath]) -> int:
    """Return the widest mode with which a new file shows nothing to those who cannot read all its sources."""
    folder = path.resolve().parent
    status = folder.stat()
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    mode = 0o666
    for source in (Path(name).resolve() for name in sources if Path(name).is_file()):
        # A folder that holds both files guards both alike.
        guards = [(above, stat.S_IXOTH) for above in source.parents if not folder.is_relative_to(above)]
        for guard, access in ((source, stat.S_IROTH), *guards):
            if not (found := guard.stat()).st_mode & access:
                is_open_to_group = found.st_gid == group and found.st_mode & access << 3
                mode &= 0o660 if is_open_to_group else 0o600
    return mode


def cache_path() -> Path:
    return platformdirs.user_cache_path("specmgr")


def make_folder(folder: Path) -> None:
    """Make a folder and those above it. If it is in the cache, close the cache to other users."""
    if folder.resolve().is_relative_to(cache_path().resolve()):
        cache_path().mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # It may be read-only, or another user's.
            cache_path().chmod(0o700)
    folder.mkdir(parents=True, exist_ok=True)


def unused_in_cache(folder: Path, days: int = 7) -> Iterator[Path]:
    """Yield what no run has touched for so many days in a folder of the cache."""
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # Another run may have removed it.
            if time.time() - entry.stat().st_mtime > days * 24 * 3600:
                yield entry


def stamps(paths: Iterable[Path | str]) -> dict[str, list[int]]:
    """Return what changes when a user's file does, even if a copy keeps its time of modification."""
    statuses = {str(path): Path(path).stat() for path in paths}
    return {path: [found.st_size, found.st_mtime_ns, found.st_ctime_ns] for path, found in statuses.items()}


def require_temporary_space() -> None:
    """Refuse to go on if the compiler has no room for its own files, which it reports as a fault of its input."""
    # LLVM takes the first of these whether or not it works, while `tempfile` would pass on to another folder.
    folder = next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")
    try:
        with tempfile.TemporaryFile(dir=folder) as file:  # Only a write shows that a quota is used up.
            file.write(bytes(4096))
        # The compiler has removed its partial files by now, so a little room is not enough.
        if (usage := shutil.disk_usage(folder)).total and usage.free < _LEAST_TEMPORARY_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        problem = f"the compiler cannot write its temporary files in {folder}: {error.strerror}"
        raise SpecmgrError(f"{problem}; make room there, or set TMPDIR to another folder") from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecmgrError(f"cannot write {path}: {error.strerror}") from error
