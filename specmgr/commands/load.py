"""`load`: make a tuned model callable from Python. This needs IREE's runtime, but not its compiler."""

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specmgr.core.calls import SCOPE, user_functions
from specmgr.core.errors import DeviceError, InputError
from specmgr.core.files import Source, StrPath, stamps
from specmgr.core.records import Backend
from specmgr.core.signature import SIGNATURE, Leaf, Signature, leaves_of, rebuilt
from specmgr.iree.vmfb import aligned_copy, read_module
from specmgr.model.inputs import read_parameter_files
from specmgr.results import BuiltModule, TuneResult

if TYPE_CHECKING:  # IREE's runtime takes a second to import, and the other commands need it only in workers.
    from specmgr.devices.runtime import Model
    from specmgr.devices.tensors import Exchange


class LoadedFunction:
    """One function of a loaded model."""

    def __init__(self, name: str, model: "Model", exchange: "Exchange", lock: threading.Lock) -> None:
        self.__name__ = name
        self._start = exchange.runtime.caller(model, name)
        self._exchange = exchange
        self._lock = lock
        stated = model.module.lookup_function(name).reflection.get(SIGNATURE)
        self.signature = Signature.read(stated) if stated else None
        """Only an imported model has one."""
        self._result_types = (
            [leaf.element for leaf in leaves_of(self.signature.results)] if self.signature else []
        )
        self._flat_forms = _flat_forms(self.signature) if self.signature else {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        signature = self.signature
        try:
            values: Sequence[Any]
            if self._flat_forms.get(len(arguments)) == tuple(keywords):
                values = (*arguments, *keywords.values())
            elif signature:
                values = signature.flatten(arguments, keywords)
            elif keywords:
                raise InputError("its arguments have no names, so give them in order")
            else:
                values = arguments
            updated = signature.updated if signature else None
            with self._lock:
                return self._exchange.call(self._start, values, updated, self._result_types, self._structured)
        except (InputError, DeviceError) as error:
            # IREE itself checks the number of the arguments, their types and their static sizes.
            is_input = isinstance(error, InputError) or isinstance(error.__cause__, ValueError)
            kind = InputError if is_input else DeviceError
            raise kind(f"cannot call @{self.__name__}: {_without_place(error)}") from None

    def _structured(self, results: Sequence[Any]) -> Any:
        if self.signature:
            return rebuilt(self.signature.results, iter(results))
        return results[0] if len(results) == 1 else tuple(results) or None


def _flat_forms(signature: Signature) -> dict[int, tuple[str, ...]]:
    """By the number of positional arguments, return the keywords of a call that has nothing to flatten or check."""
    if signature.sizes or not all(isinstance(tree, Leaf) for tree in signature.arguments.values()):
        return {}
    names = tuple(signature.arguments)
    return {count: names[count:] for count in range(len(names[: signature.positional]) + 1)}


class LoadedModel:
    """A model on its device, with an attribute for each function. Calling it calls `main`, or its only function."""

    def __init__(self, functions: Mapping[str, LoadedFunction]) -> None:
        vars(self).update(functions)
        self.__names = list(functions)
        self.__main = functions[self.__names[0]] if len(functions) == 1 else functions.get("main")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.__main is None:
            raise InputError(
                f"the model has several functions, so call one by name: {', '.join(self.__names)}"
            )
        return self.__main(*arguments, **keywords)

    def __getattr__(self, name: str) -> LoadedFunction:
        names = ", ".join(vars(self).get("_LoadedModel__names", ()))
        raise AttributeError(f"the model has no function '{name}'; it has {names}")

    def __repr__(self) -> str:
        return f"<LoadedModel: {', '.join(self.__names)}>"


def load(
    model: TuneResult | StrPath,
    *,
    parameters: StrPath | Sequence[StrPath] | None = None,
    device: object = None,
    graphs: bool = True,
) -> LoadedModel:
    """Load what `tune` returned, or a compiled module, to be called with PyTorch's tensors or NumPy's arrays.

    `parameters` are files of weights, each as `FILE` or `SCOPE=FILE`. They go before those of a result.
    `device` is the number of a GPU, or its name or `torch.device`, such as `cuda:1`.
    Without `graphs`, no call is replayed as a CUDA graph.
    """
    from specmgr.devices.model_data import index_parameters
    from specmgr.devices.runtime import Runtime
    from specmgr.devices.tensors import Exchange

    if isinstance(model, TuneResult):
        name, built = "the result", built_module(model)
    else:
        name, built = os.fspath(model), BuiltModule(Source.open(model).read())
    vmfb = aligned_copy(built.vmfb)
    module = read_module(name, vmfb)
    backend: Backend = module.targets[0][0] if module.targets else "cpu"
    ordinal = _ordinal(device, backend)
    files = [*_given_files(parameters), *_unchanged_files(built, bool(parameters))]
    runtime = None
    if graphs and backend == "cuda" and sys.platform == "linux":  # cuda-bindings is installed only there.
        from specmgr.devices.cuda_replay import replaying_runtime

        runtime = replaying_runtime(vmfb, sorted(module.functions), ordinal)
    runtime = runtime or Runtime(backend, ordinal)
    runtime.provide_weights(index_parameters(files))
    try:
        loaded = runtime.load(vmfb, can_reset=False)
    except DeviceError as error:
        if re.search(r"NOT_FOUND;.*io_parameters", str(error)):
            raise InputError(
                f"the model lacks its weights ({_without_place(error)}); give their files as `parameters`"
            ) from None
        raise
    names, lock = user_functions(loaded.module.function_names), threading.Lock()
    return LoadedModel(
        {name: LoadedFunction(name, loaded, Exchange(runtime, backend, ordinal), lock) for name in names}
    )


def built_module(result: TuneResult) -> BuiltModule:
    """Return the module that a run has validated."""
    # Type checkers do not know that a result keeps this `InitVar` as an attribute.
    built: BuiltModule | None = result.built  # type: ignore[attr-defined]
    if built is None:
        reason = f"failed: {result.error}" if result.error else "did not run the model"
        raise InputError(f"the run made no module, since it {reason}")
    return built


def _unchanged_files(built: BuiltModule, has_others: bool) -> Iterator[tuple[str, str]]:
    """A later run with the same output replaces the archive, and its weights may be another model's."""
    for scope, path in built.parameters:
        if Path(path).exists() and stamps([path])[path] == built.stamps[path]:
            yield scope, path
        elif not has_others:
            raise InputError(
                f"{path} has changed since this result's run. Give each model an `output` of its own, "
                "or name the weights to use with `parameters`"
            )


def _given_files(parameters: StrPath | Sequence[StrPath] | None) -> Iterator[tuple[str, str]]:
    """A file with no scope also serves the scope that imported models have."""
    listed = [parameters] if isinstance(parameters, str | os.PathLike) else parameters or ()
    for scope, path in read_parameter_files([os.fspath(one) for one in listed]):
        yield from [(scope, path)] if scope else [("", path), (SCOPE, path)]


def _ordinal(device: object, backend: Backend) -> int:
    found = re.fullmatch(r"(cpu|cuda|hip)?:?(\d*)", "" if device is None else str(device))
    if not found or (found[1] and (found[1] == "cpu") != (backend == "cpu")):
        raise InputError(f"the model was compiled for {backend}, so it cannot run on the device '{device}'")
    return int(found[2] or 0)


def _without_place(error: Exception) -> str:
    """Leave out where in IREE's source an error arose, and the calls that led there."""
    return re.sub(r"^.*?\.cc?:\d+: [A-Z_]+; |; while invoking.*", "", str(error))
