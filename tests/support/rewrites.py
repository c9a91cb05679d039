"""Write a model's rewrite spec, and lower or run the model with it."""

import functools
import os
import re
from pathlib import Path

import numpy as np

from specmgr.api import load
from specmgr.core.files import Source
from specmgr.iree.pipeline_options import OPTIONS, USUAL_WITH_TRITON, flags_of
from specmgr.iree.target import Target, start_compiler
from specmgr.measure.model_compiler import _rewrite_spec
from specmgr.model.extract import Selection, lower_model
from specmgr.specs.build import Build
from specmgr.specs.spec import Stage

from support.models import compiler, write
from support.runs import stock

USUAL, CHANNELS_LAST = (
    flags_of([one for one in OPTIONS if one.name in USUAL_WITH_TRITON[n]]) for n in (0, 2)
)


@functools.cache
def rewrite_spec(text):
    return compiler()[0].call(_rewrite_spec, Source("model.mlir", text.encode()))


def kinds_in(text):
    return set(re.findall(r"util\.func private @(\w+)_\d+", rewrite_spec(text) or ""))


def rewriting(folder, text, flags=()):
    """Add to some flags the one that applies a model's rewrite spec."""
    return Build(flags).naming({Stage.REWRITES: write(folder, rewrite_spec(text), "spec.rewrites.mlir")})


def lowered(text, flags, target="gfx942"):
    """Lower a model in a compiler that does not outlive the files which its flags name."""
    worker, chip = start_compiler(Target.parse(target), flags)
    with worker:
        return worker.call(
            lower_model, Source("model.mlir", text.encode()), chip, Selection(), Path(os.devnull)
        )


def run_on_cpu(folder, text, flags=()):
    """Compile a model with IREE's own tool, and return its results for the same random inputs each time."""
    module = folder / f"model{len(flags)}.vmfb"
    cpu = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    stock("iree-compile", write(folder, text), *cpu, "--iree-llvmcpu-target-cpu=host", *flags, "-o", module)
    random, types = np.random.default_rng(1), re.findall(r"%in\d+: !torch.vtensor<\[(.*?)\],f(\d+)>", text)
    inputs = [
        random.standard_normal(list(map(int, shape.split(",")))).astype(f"float{bits}")
        for shape, bits in types
    ]
    results = load(module)(*inputs)
    return [np.array(one) for one in (results if isinstance(results, tuple | list) else [results])]
