"""Find out from a compiled module's bytecode which functions give the device the same work in each call."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from iree import _runtime_libs

_DISASSEMBLER = Path(*_runtime_libs.__path__, "iree-dump-module")
_FUNCTION = re.compile(r"^vm\.func @(.*?)\((.*?)^}", re.MULTILINE | re.DOTALL)
_CALLEE = re.compile(r"vm\.call\S* @([^\s(]+)")
_FENCE_STORE = re.compile(r"vm\.global\.store.* : !hal\.fence$", re.MULTILINE)
# These may change what any function does later. A callee of the module's own is not followed.
_CHANGES_HOST = re.compile(r"vm\.(global\.store|list\.|buffer\.|call\S* @(?!hal\.))[^\s(]*")
# These describe buffers, or have the device work on them. None moves data between the host and the device.
_PLAIN_CALLEE = re.compile(
    r"""hal\.(
        buffer\.(assert|length|subspan|allocation\.\w+)
        | buffer_view\.(assert|buffer|create|dim|element_type|encoding_type|rank)
        | command_buffer\.(create|finalize|execution_barrier|dispatch|fill_buffer|copy_buffer)
        | device\.(allocator|queue\.(alloca|dealloca|barrier|copy|fill|flush|execute|execute\.indirect))
        | devices\.get | executable\.lookup\.function | fence\.(create|join|await|signal)
    )""",
    re.VERBOSE,
)

# The numbers of fields in IREE's bytecode_module_def.fbs.
_SEGMENTS, _EXTERNAL_OFFSET, _EXTERNAL_LENGTH = 9, 3, 4
_SEGMENT_ALIGNMENT = 64


@dataclass(frozen=True)
class HostCode:
    """What some functions of a module do on the host."""

    obstacles: Mapping[str, str]
    """What keeps a function's work from depending only on its arguments' shapes and numbers. The others are absent."""
    leaves_work: bool
    """They keep a fence for the next call, so an update of their state may go on after they have returned."""


def read_host_code(vmfb: bytes | memoryview, functions: Collection[str]) -> HostCode:
    """Whatever this does not recognize is an obstacle."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(_without_constants(vmfb))
        command = [str(_DISASSEMBLER), "--output=disassembly", file.name]
        listing = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        ).stdout
    bodies = dict.fromkeys(functions, "")
    for name, body in _FUNCTION.findall(listing):
        if name in bodies:  # The listing may give a private function the name of a public one.
            bodies[name] += body
    code, fences = _FENCE_STORE.subn("", "".join(bodies.values()))
    if not all(bodies.values()):
        obstacles = dict.fromkeys(functions, "its bytecode could not be read")
    elif change := _CHANGES_HOST.search(code):
        obstacles = dict.fromkeys(functions, f"the module's host code has {change[0]}")
    else:
        obstacles = {
            name: f"its host code calls {callee}"
            for name, body in bodies.items()
            for callee in _CALLEE.findall(body)
            if not _PLAIN_CALLEE.fullmatch(callee)
        }
    return HostCode(obstacles, leaves_work=bool(fences))


def _without_constants(vmfb: bytes | memoryview) -> bytes:
    """Return a module's FlatBuffer, with the data after it made empty. Printing weights takes 30 s for a gigabyte."""
    mark = re.search(b"IREE", vmfb)
    start = mark.start() - 8 if mark else 0  # Its size and the place of its root come before the mark.
    data = bytearray(vmfb[start : start + 4 + struct.unpack_from("<I", vmfb, start)[0]])

    def read(kind: str, place: int) -> int:
        return int(struct.unpack_from(f"<{kind}", data, place)[0])

    def follow(place: int) -> int:
        return place + read("I", place)

    def field(table: int, number: int) -> int | None:
        layout, entry = table - read("i", table), 4 + 2 * number
        offset = read("H", layout + entry) if entry < read("H", layout) else 0
        return table + offset if offset else None

    if listed := field(follow(4), _SEGMENTS):
        for index in range(read("I", segments := follow(listed))):
            segment = follow(segments + 4 + 4 * index)
            for place in filter(None, (field(segment, _EXTERNAL_OFFSET), field(segment, _EXTERNAL_LENGTH))):
                data[place : place + 8] = bytes(8)
    return bytes(data) + bytes(_SEGMENT_ALIGNMENT)
