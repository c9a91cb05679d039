"""What `load` adds to a call of a module, and how soon a second process runs with the backend for `torch.compile`.

The module alone is called with buffers that are already on the device, and IREE's usual settings. This needs a GPU.
"""

import argparse
import os
import subprocess
import sys
import time

import torch
import transformers
from common import scratch
from stock import medians_us

from specmgr.api import Options, load, tune
from specmgr.core.calls import Call, Input
from specmgr.devices.model_data import index_parameters
from specmgr.devices.runtime import Runtime
from specmgr.iree.target import Target


def example() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """Return a BERT of the size of MiniLM-L6, and one sequence of 128 tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    ids = torch.randint(30000, (1, 128), device="cuda")
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval().half().cuda()
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def require_close(actual: object, expected: object) -> None:
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.last_hidden_state, expected.last_hidden_state, atol=0.05, rtol=0.05)


def with_load(budget_s: float) -> None:
    model, inputs = example()
    with scratch() as folder:
        options = Options(
            pipeline=True, budget_s=budget_s, output=folder / "spec.mlir", db=folder / "trials.db"
        )
        result = tune(model, options, example_inputs=inputs)
        fast, runtime = load(result), Runtime(Target.parse(result.target).backend, 0)
        runtime.provide_weights(index_parameters(result.built.parameters))
        call = Call("main", tuple(Input("i64", (1, 128), one.cpu().numpy()) for one in inputs.values()))
        [[alone]] = runtime.bind([runtime.load(result.built.vmfb)], (call,))
    require_close(fast(**inputs), model(**inputs))
    alone_us, loaded_us, eager_us = medians_us([alone.run, lambda: fast(**inputs), waiting(model, inputs)])
    print(
        f"the module alone: {alone_us:.0f} us; through load: {loaded_us:.0f} us; PyTorch: {eager_us:.0f} us"
    )


def waiting(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> object:
    return lambda: (model(**inputs), torch.cuda.synchronize())


def with_backend(budget_s: float) -> None:
    model, inputs = example()
    expected, fast = model(**inputs), torch.compile(model, backend="specmgr", options={"budget_s": budget_s})
    started = time.perf_counter()
    require_close(fast(**inputs), expected)
    first_s, [call_us] = time.perf_counter() - started, medians_us([waiting(fast, inputs)])
    print(f"the backend's first call: {first_s:.1f} s; later ones: {call_us:.0f} us")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--only", choices=("load", "backend"), help="do this part, once and in this process")
    options = parser.parse_args()
    if options.only:
        (with_load if options.only == "load" else with_backend)(options.budget)
        return
    with scratch() as cache:
        for part in ("load", "backend", "backend"):
            command = [sys.executable, __file__, f"--budget={options.budget}", f"--only={part}"]
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, check=True)


if __name__ == "__main__":
    main()
