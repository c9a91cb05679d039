"""Read the graph of a `.pt2`, move it to the CPU, and refuse what PyTorch would run as code.

The graph is JSON, but PyTorch evaluates its sizes with SymPy, looks up its ops among Python's functions, imports
the modules that its containers name, and pastes its names into Python source.
"""

import json
import re
from typing import Any

import sympy
from torch.utils._sympy import functions, numbers

from specmgr.model.importers import UnusableModelError, brief

_PLAIN_TEXT = re.compile(r"[\w .:/@+-]*")
_NAME = re.compile(r"\w*")
_OP = re.compile(
    # These two ops of ATen read and write files.
    r"torch\.ops\.(?!aten\.(from_file|save)\.)(aten|prims|quantized_decomposed)\.\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|flex_attention|out_dtype"
    r"|invoke_subgraph|auto_functionalized(_v2)?|with_effects|wrap_with_(autocast|set_grad_enabled))"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|[gl][et]|eq|ne|and_|or_|not_)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_\w+|torch\._functorch\.predispatch\._?[a-z]\w*"
)
_QUOTED_ATOM = re.compile(r"""\b(Symbol\('[a-z]+\d+'|Float\('[-+.\de]+')""")
_SYMPY_NAMES = {"True", "False", "None"} | {
    name
    for module in (sympy, functions, numbers)
    for name, value in vars(module).items()
    if isinstance(value, sympy.Basic) or (isinstance(value, type) and issubclass(value, sympy.Basic))
}


def read_graph(data: bytes, trusted: bool) -> tuple[dict[str, Any], list[Any]]:
    """Return a graph that PyTorch can build, and the trees of its arguments and its results as they were saved."""
    graph: dict[str, Any] = json.loads(data, object_hook=_on_cpu)
    # The guards are Python source. They only check the sizes of a call, and IREE does not import them.
    graph["guards_code"] = []
    entries = graph["graph_module"]["module_call_graph"]
    trees = [json.loads(entries[0]["signature"][key])[1] for key in ("in_spec", "out_spec")]
    for entry in entries:
        for key in ("in_spec", "out_spec") if entry["signature"] else ():
            protocol, tree = json.loads(entry["signature"][key])
            entry["signature"][key] = json.dumps([protocol, _plain_containers(tree)])
    if not trusted:
        _require_data(graph, ())
    return graph, trees


def needs_trust(cause: str) -> UnusableModelError:
    return UnusableModelError(
        f"{cause}, which can run code; if you trust the file, add --trust (in Python, `trust=True`)"
    )


def _on_cpu(part: dict[str, Any]) -> dict[str, Any]:
    if part.keys() == {"type", "index"} and isinstance(part["type"], str) and part["type"] != "meta":
        return {"type": "cpu", "index": None}
    if part.get("target") == "torch.ops.higher_order.wrap_with_autocast":
        part["inputs"][0]["arg"] = {"as_string": "cpu"}
    return part


def _plain_containers(tree: dict[str, Any]) -> dict[str, Any]:
    """Put a tuple in the place of each class that holds tensors, such as those of Transformers.

    PyTorch refuses a class that nobody has registered, and only the tensors in it matter here.
    """
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children = [_plain_containers(child) for child in tree["children_spec"]]
    if tree["type"] == "builtins.dict" and all(map(_is_plain_key, keys := json.loads(tree["context"]))):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = "builtins.list" if tree["type"] == "builtins.list" else "builtins.tuple"
    return {"type": kind, "context": "null", "children_spec": children}


def _is_plain_key(key: object) -> bool:
    return bool(_PLAIN_TEXT.fullmatch(str(key)))


def _require_data(value: Any, path: tuple[str, ...]) -> None:
    """Check each string of the graph, by the keys that lead to it."""
    if isinstance(value, dict):
        for key, part in value.items():
            _require(_is_plain_key(key), "the name", key)
            if key == "expr_str":
                _require(isinstance(part, str) and _is_arithmetic(part), "the size", part)
            else:
                _require_data(part, (*path, key))
    elif isinstance(value, list):
        for part in value:
            _require_data(part, path)
    elif not isinstance(value, str) or _is_never_evaluated(path):
        return
    elif path[-1] in ("target", "as_operator"):
        _require(bool(_OP.fullmatch(value)), "the op", value)
    elif path[-1] in ("name", "as_name", "forward_arg_names"):
        _require(bool(_NAME.fullmatch(value)), "the name", value)
    else:  # A weight's name is a path of attributes, which must not lead into Python's own.
        _require(_is_plain_key(value) and not re.search(r"(^|\.)__\w+__(\.|$)", value), "the text", value)


def _is_never_evaluated(path: tuple[str, ...]) -> bool:
    """Whether a string is a note on a node, an argument of an op, or one of the containers that were rewritten."""
    if path[:2] == ("graph_module", "module_call_graph") and path[2:] in (
        ("signature", "in_spec"),
        ("signature", "out_spec"),
    ):
        return True
    is_argument = path[-1] in ("as_string", "as_strings") and path[:3] == ("graph_module", "graph", "nodes")
    is_note = path[-3:-1] in (("nodes", "metadata"), ("graph_module", "metadata"))
    return is_argument or is_note or path == ("torch_version",)


def _is_arithmetic(expression: str) -> bool:
    """Whether a size, as `sympy.srepr` prints it, only builds SymPy's expressions from numbers and symbols."""
    rest = re.sub(r"\b[a-z_]+=", "", _QUOTED_ATOM.sub("Integer(0", expression))
    names = set(re.findall(r"[A-Za-z_]\w*", rest))
    return bool(re.fullmatch(r"[\w(), -]*", rest, re.ASCII)) and names <= _SYMPY_NAMES


def _require(is_data: bool, noun: str, value: object) -> None:
    if not is_data:
        raise needs_trust(f"PyTorch would evaluate {noun} `{brief(str(value)[:80])}`")
