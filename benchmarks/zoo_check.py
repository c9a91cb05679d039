"""Take each model of `zoo.py` through `tune --pipeline --vmfb` on the CPU, and `--compile-only` for gfx942.

Neither outcome is taken on trust. A module is run again beside its framework, on other inputs than `tune` had, and a
model that `tune` could not compile is given to the stock `iree-compile`.

    python benchmarks/zoo_check.py FOLDER [NAME...]
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import SPECMGR, scratch

from specmgr.core import elements
from specmgr.iree.target import Target
from specmgr.model.inputs import read_inputs
from specmgr.model.open import open_model


def tune(path: Path, inputs: Sequence[str], folder: Path, *options: str) -> tuple[int, dict[str, Any], str]:
    command = [*SPECMGR, "tune", str(path), *(f"--input={one}" for one in inputs), "--db=trials.db", "--json"]
    done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
    error = done.stderr.partition("\nerror: ")[2].partition("\n")[0]
    return done.returncode, json.loads(done.stdout or "{}"), error


def framework_outputs(path: Path, inputs: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Run a model as its framework's users would, and return the inputs and the outputs as NumPy arrays."""
    generator = np.random.default_rng(1)
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session, feeds = onnxruntime.InferenceSession(path, options), {}
        shapes = [one.value.shape for one in read_inputs(inputs) if one.value]
        for own, shape in zip(
            session.get_inputs(), shapes or [one.shape for one in session.get_inputs()], strict=True
        ):
            kind = own.type.removeprefix("tensor(").removesuffix(")")
            if "float" in kind:
                feeds[own.name] = generator.normal(size=shape).astype("float32" if kind == "float" else kind)
            else:  # Ones are valid as masks and as the types of tokens.
                feeds[own.name] = generator.integers(1, 100 if own.name == "input_ids" else 2, shape).astype(
                    kind
                )
        return list(feeds.values()), session.run(None, feeds)
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    from specmgr.model.importers.pt2 import load_programs

    program = load_programs(path, trusted=False)["main"]
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda one: one.flip(-1) if one.dim() else one, program.example_inputs
    )
    with torch.no_grad():
        results = program.module()(*arguments, **keywords)

    def arrays(tree: Any) -> list[Any]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        halves = elements.dtype("bf16")
        return [t.float().numpy().astype(halves) if t.dtype == torch.bfloat16 else t.numpy() for t in tensors]

    return arrays((arguments, keywords)), arrays(results)


def module_error(path: Path, inputs: Sequence[str], folder: Path, result: dict[str, Any]) -> float:
    """Return the largest relative error among a module's outputs, in the 2-norm."""
    arguments, expected = framework_outputs(path, inputs)
    command = [
        word for word in result["imported"]["run_command"].split()[1:] if not word.startswith("--input")
    ]
    for number, values in enumerate(arguments):
        values.tofile(folder / f"in{number}.bin")
        kind = (
            values.dtype.name.replace("bfloat", "bf")
            .replace("float", "f")
            .replace("int", "i")
            .replace("bool", "i1")
        )
        command.append(f"--input={'x'.join([*map(str, values.shape), kind])}=@in{number}.bin")
    command += [f"--output=@out{number}.bin" for number in range(len(expected))]
    subprocess.run([tool("iree-run-module"), *command], cwd=folder, check=True, capture_output=True)
    errors = []
    for number, wanted in enumerate(expected):
        got, wanted = (
            np.fromfile(folder / f"out{number}.bin", wanted.dtype).astype(float),
            wanted.ravel().astype(float),
        )
        errors.append(float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)))
    return max(errors)


def failure(path: Path, target: str, status: int, error: str) -> str:
    if status != 1:
        return f"exit {status}: {error}"
    command = [tool("iree-compile"), "-", *Target.parse(target).flags, "-o", "/dev/null"]
    stock = subprocess.run(command, input=open_model(path).read(), capture_output=True)
    return f"exit 1, and iree-compile {'fails too' if stock.returncode else 'DOES NOT FAIL'}: {error}"


def tool(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--budget", default="20s", help="for each run on the CPU")
    given = parser.parse_args()
    index = json.loads((given.folder / "index.json").read_text())
    for name in given.names or index:
        entry = index[name]
        path, inputs = given.folder.resolve() / entry["file"], entry["inputs"]
        with scratch() as folder:
            options = ("--target=cpu", "--pipeline", "--vmfb=model.vmfb", f"--budget={given.budget}")
            status, result, error = tune(path, inputs, folder, *options)
            if status:
                on_cpu = failure(path, "cpu", status, error)
            else:
                model = result["model"]
                assert model["reference_matches"]
                on_cpu = f"matches {model['reference']}, {model['speedup'] or 1:.2f}x"
                on_cpu += f", error {module_error(path, inputs, folder, result):.0e}"
            status, _, error = tune(path, inputs, folder, "--target=gfx942", "--compile-only", "--trials=1")
        on_amd = failure(path, "gfx942", status, error) if status else "compiles"
        print(f"{entry['file']:18} {entry['type']:5} cpu: {on_cpu} | gfx942: {on_amd}", flush=True)


if __name__ == "__main__":
    main()
