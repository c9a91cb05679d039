"""Load the programs in a `.pt2` file onto the CPU, running nothing of a file that is not trusted.

`torch.export.load` unpickles objects, loads any AOTInductor library in the archive, and needs the device that the
program was exported on. So the archive is read here, and PyTorch only builds the graph.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from specmgr.model.importers import UnusableModelError, brief, require_function_name
from specmgr.model.importers.pt2_graph import needs_trust, read_graph
from specmgr.model.importers.torch_sharing import merge_aliases
from specmgr.model.importers.torch_signature import TREES

_GRAPH = re.compile(r"models/(.+)\.json")
_FAKE_TENSOR = "torch._export.serde.serialize._reconstruct_fake_tensor"


def load_programs(path: Path, trusted: bool) -> dict[str, Any]:
    """Return each `ExportedProgram` by the name of its function, which is `main` for that of `torch.export.save`.

    Their arguments and results come in plain tuples, lists and dicts.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return _Loader(archive, trusted).programs()
    except zipfile.BadZipFile as error:
        raise UnusableModelError("it is not a file of `torch.export.save`, or is cut short") from error
    except UnusableModelError:
        raise
    except Exception as error:
        raise UnusableModelError(f"PyTorch cannot load it: {brief(error.__cause__ or error)}") from error


class _Loader:
    """Reads the records of one archive."""

    def __init__(self, archive: zipfile.ZipFile, trusted: bool) -> None:
        self._archive, self._trusted = archive, trusted
        # Every record is under one folder, which has the name that the file was saved with.
        self._records = {name.partition("/")[2]: name for name in archive.namelist()}
        self._storages: dict[str, Any] = {}

    def programs(self) -> dict[str, Any]:
        if not (names := [found[1] for found in map(_GRAPH.fullmatch, self._records) if found]):
            advice = "write it with `torch.export.save` of PyTorch 2.9 or later"
            raise UnusableModelError(f"it holds no program that this PyTorch reads; {advice}")
        for name in names:
            require_function_name(name)
        return {"main" if names == ["model"] else name: self._program(name) for name in names}

    def _program(self, name: str) -> Any:
        graph, trees = read_graph(self._read(f"models/{name}.json"), self._trusted)
        program = serialize.ExportedProgramDeserializer().deserialize(
            serialize._dict_to_dataclass(schema.ExportedProgram, graph),
            self._tensors(name, "weights"),
            self._tensors(name, "constants"),
        )
        if data := self._read(f"data/sample_inputs/{name}.pt"):
            leaves = pytree.tree_leaves(self._saved(data, "its example inputs"))
            program.example_inputs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        program.graph_module.meta[TREES] = trees
        merge_aliases(program)
        return program

    def _read(self, record: str) -> bytes:
        return self._archive.read(self._records[record])

    def _tensors(self, program: str, kind: str) -> Any:
        """Return the weights or the constants, by name."""
        folder = f"data/{kind}"
        if (whole := f"{folder}/{program}.pt") in self._records:  # PyTorch 2.8 saved them all together.
            return self._saved(self._read(whole), f"its {kind}")
        entries = json.loads(self._read(f"{folder}/{program}_{kind}_config.json"))["config"]
        return {name: self._value(name, folder, entry) for name, entry in entries.items()}

    def _value(self, name: str, folder: str, entry: Mapping[str, Any]) -> Any:
        record = f"{folder}/{entry['path_name']}"
        if not entry["use_pickle"]:
            tensor = self._raw_tensor(record, entry["tensor_meta"])
            if entry["is_param"]:
                return torch.nn.Parameter(tensor, requires_grad=entry["tensor_meta"]["requires_grad"])
            return tensor
        if not entry["path_name"].startswith(("custom_obj_", "opaque_obj_")):
            return self._saved(self._read(record), f"its tensor '{name}'")
        if not self._trusted:
            raise needs_trust(f"its object '{name}' would have to be unpickled")
        is_scripted = entry["path_name"].startswith("custom_obj_")
        return (torch._C._pickle_load_obj if is_scripted else pickle.loads)(self._read(record))

    def _raw_tensor(self, record: str, meta: Mapping[str, Any]) -> Any:
        """Return a view of a record. Tied weights are views of the same one."""
        if record not in self._storages:
            data = bytearray(self._read(record))
            self._storages[record] = torch.frombuffer(data, dtype=torch.uint8) if data else None
        if (storage := self._storages[record]) is None:
            return _blank(meta)
        values = storage.view(serialize.deserialize_scalar_type(meta["dtype"]))
        return values.as_strided(
            _ints(meta["sizes"]), _ints(meta["strides"]), meta["storage_offset"]["as_int"]
        )

    def _saved(self, data: bytes, what: str) -> Any:
        """Load what `torch.save` wrote. With `weights_only`, PyTorch builds only tensors and plain containers."""
        try:
            with torch.serialization.safe_globals([(_fake_tensor, _FAKE_TENSOR)]):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not self._trusted:
                raise needs_trust(f"{what} would have to be unpickled") from error
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _blank(meta: Mapping[str, Any]) -> Any:
    """Return a tensor that was saved with no data, since it was empty, fake or on the meta device."""
    device = "meta" if meta["device"]["type"] == "meta" else "cpu"
    return torch.zeros(
        _ints(meta["sizes"]), dtype=serialize.deserialize_scalar_type(meta["dtype"]), device=device
    )


def _fake_tensor(meta: bytes, is_parameter: bool) -> Any:
    """Stand in for PyTorch's function that rebuilds a fake tensor, which evaluates its sizes as Python."""
    return _blank(json.loads(meta))


def _ints(values: list[Mapping[str, int]]) -> list[int]:
    return [value["as_int"] for value in values]
