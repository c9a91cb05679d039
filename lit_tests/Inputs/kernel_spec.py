"""Print a spec whose rules carry the likeliest Triton kernel for each of a model's dispatches that can have one."""

import os
import sys
from pathlib import Path

from specmgr.core.records import TRITON
from specmgr.generators.rules import emit_spec
from specmgr.iree.compiler import Compiler
from specmgr.iree.target import Target, read_chip
from specmgr.model.extract import Selection, lower_model
from specmgr.model.open import open_model
from specmgr.tuning.plan import make_plan

model, target = sys.argv[1], Target.parse(sys.argv[2])
compiler = Compiler(target.flags)
chip = read_chip(compiler, target)
lowering = lower_model(compiler, open_model(model), chip, Selection(), Path(os.devnull))
tasks = make_plan(lowering.dispatches, chip).tasks
spaces = ((task, task.spaces[TRITON]) for task in tasks if TRITON in task.spaces)
print(emit_spec([task.rule(space.config(space.likeliest)) for task, space in spaces]))
