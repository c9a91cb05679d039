"""Load the program in a `.pt2` file."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from specmgr.model.importers import UnusableModelError, brief


def load_program(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [archive.read(name) for name in archive.namelist() if name.endswith("models/model.json")]
    except zipfile.BadZipFile as error:
        raise UnusableModelError("it is not a file of `torch.export.save`, or is cut short") from error
    if not graphs:
        raise UnusableModelError(
            "it holds no program that this PyTorch reads; write it with `torch.export.save` of PyTorch 2.9 or later"
        )
    for entry in json.loads(graphs[0])["graph_module"]["module_call_graph"]:
        if signature := entry["signature"]:
            _register_containers(json.loads(signature["out_spec"])[1])
    try:  # `torch.export.load` calls this, but only logs why it failed.
        return load_pt2(str(path)).exported_programs["model"]
    except Exception as error:
        raise UnusableModelError(f"PyTorch cannot load it: {brief(error.__cause__ or error)}") from error


def _register_containers(tree: Mapping[str, Any]) -> None:
    """Register a stand-in for each class that the results come in, such as those of Transformers.

    PyTorch refuses a file that names a class which nobody has registered, but only the tensors in them matter here.
    """
    if (name := tree["type"]) and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        kind = type(name.rpartition(".")[2], (tuple,), {})
        pytree.register_pytree_node(
            kind,
            lambda value: (list(value[0]), value[1]),
            lambda children, context: kind((children, context)),
            serialized_type_name=name,
            to_dumpable_context=lambda context: context,
            from_dumpable_context=lambda context: context,
        )
    for child in tree["children_spec"]:
        _register_containers(child)
