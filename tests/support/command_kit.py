"""Commands of each kind, the model that is made of some, and what a spec sees of it."""

import os
import shlex
from pathlib import Path

import numpy as np

from specmgr.core.files import Source
from specmgr.iree.configs import carries
from specmgr.iree.flags import with_flags
from specmgr.iree.ir.executables import launched_functions
from specmgr.iree.target import Target
from specmgr.model.extract import Selection, lower_model
from specmgr.model.library_commands import read_commands
from specmgr.model.library_commands.compiling import library_flags
from specmgr.model.open import parse_model
from specmgr.specs.apply import apply_spec

from support.spec_kit import compiler

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
NCHW = NHWC.replace("NHWC", "NCHW")
NDHWC = NHWC.replace("NHWC", "NDHWC")


def hipblaslt(
    m=3, n=5, k=7, trans="TN", types="bf16 bf16 bf16 bf16", alpha=1, beta=0, batch=1, more="", then="none"
):
    """Return a line as hipBLASLt logs it."""
    typed = " ".join(f"--{x}_type {element}_r" for x, element in zip("abcd", types.split(), strict=True))
    return (
        f"hipblaslt-bench --api_method c -m {m} -n {n} -k {k} --lda {k} --ldb {k} --ldc {m} --ldd {m}  --stride_a 0 "
        f"--stride_b 0 --stride_c 0 --stride_d 0  --alpha {alpha:f} --beta {beta:f} --transA {trans[0]} "
        f"--transB {trans[1]} --batch_count {batch} --scaleA 0 --scaleB 0 {more} {typed} --scale_type f32_r "
        f"--bias_type f32_r  --compute_type f32_r --algo_method index --solution_index 17 --activation_type {then}"
    )


def aten(op, *arguments, element="c10::BFloat16"):
    """Return BOO's command for an op. A tensor is an array, whose strides count, and any other argument a value."""

    def entries(one):
        if not isinstance(one, np.ndarray):
            return [], "Scalar", [], str(one)
        return (
            list(one.shape),
            "bool" if one.dtype == bool else element,
            [s // one.itemsize for s in one.strides],
            "",
        )

    return shlex.join(
        [f"aten::{op}", *(str(list(one)) for one in zip(*map(entries, arguments), strict=True))]
    )


def log_of(*lines):
    return read_commands(Source("convs.txt", "\n".join([*lines, ""]).encode()))


def model_of(*lines):
    return Source("convs.mlir", "\n".join(log_of(*lines).functions()).encode())


def flags_of(lines, target="gfx942", flags=()):
    return with_flags(library_flags(log_of(*lines).libraries, Target.parse(target)), tuple(flags))


def lowered(source, flags, target="gfx942"):
    """Return a model's dispatches."""
    worker, chip = compiler(target, flags)
    return worker.call(lower_model, source, chip, Selection(), Path(os.devnull)).dispatches


def gets_config(session, dispatch, spec, config):
    """In a worker, tell whether a spec gives a dispatch this config."""
    [function] = launched_functions(apply_spec(session, dispatch.module, spec), [dispatch])
    return carries(function, config)


def cpu_module(command):
    """Return a command's model, compiled for this CPU, and the call that a run makes of it."""
    worker, chip = compiler("cpu", flags_of([command], "cpu"))
    return worker.call(_compile, model_of(command), chip)


def _compile(session, source, chip):
    [[call]] = lower_model(session, source, chip, Selection(), Path(os.devnull)).requests
    session.run(module := parse_model(session, source))
    return session.vmfb(module), call
