"""Write the MLIR that iree-turbine's BOO gives IREE for each command on standard input, and the flags that it adds.

This takes the path of BOO's driver and of AMD's tuner, as far as the point where BOO would call the compiler.
"""

import json
import shlex
import sys
import types
from pathlib import Path

import torch
from iree.compiler import ir
from iree.turbine.kernel.boo.op_exports.registry import BooOpRegistry
from iree.turbine.kernel.boo.runtime import launch


class ReachedCompilerError(Exception):
    pass


def stop_at_compiler(_name, _flags, source):
    sources.append(source)
    raise ReachedCompilerError


def export_with_tracing(*arguments, export=torch.export.export, **options):
    key = torch._C.DispatchKey.PreDispatch
    with torch._C._SetExcludeDispatchKeyGuard(key, False):
        return export(*arguments, **options)


# iree-turbine 3.9 calls a method that MLIR's bindings have since dropped. It also exports from within a compiled
# function, where PyTorch 2.11 and later switch off the tracing that this needs. Later releases mend both.
torch.export.export = export_with_tracing
for base in (ir.Type, ir.Attribute, ir.Value):
    base.isinstance = classmethod(lambda kind, value: isinstance(value, kind))
launch.user_flags_jit_callback = stop_at_compiler

sources = []
for command in sys.stdin:
    torch.compiler.reset()
    signature = BooOpRegistry.parse_command(shlex.split(command))
    try:
        signature.get_compiled_module(backend="iree_boo_experimental")(
            *signature.get_sample_args(splat_value=0)
        )
    except ReachedCompilerError:
        continue
    sys.exit(f"BOO compiled nothing for {command}")
device = types.SimpleNamespace(driver_id="hip", compile_target_flags=["--iree-rocm-target=gfx942"])
flags = launch.default_compiler_flags_callback(device, Path())
Path(sys.argv[1]).write_text(json.dumps({"sources": sources, "flags": flags}))
