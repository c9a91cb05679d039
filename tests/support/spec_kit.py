"""Small specs, and the configs that IREE's own pipeline gives a model with them.

A config is named by the row count of its workgroup tile.
"""

import atexit
import contextlib
import functools
import re
import tempfile

from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.iree.ir.mlir import find_ops, symbol_name
from specmgr.iree.release import ONE_THREAD_FLAG
from specmgr.iree.target import Target, start_compiler
from specmgr.model.open import dispatch_sources
from specmgr.specs.link import link_sources
from specmgr.specs.read import open_specs

from support.paths import ROOT

CASES = ROOT / "tests" / "cases"
EXAMPLES = ROOT / "examples"
MODEL = CASES / "model.mlir"

OP, PARAM = "!transform.any_op", "!transform.any_param"
MARK = "attributes {iree_codegen.tuning_spec_entrypoint}"
APPLY = f"""
transform.named_sequence @apply(%op: {OP} {{transform.readonly}}, %config: {PARAM} {{transform.readonly}}) {{
  transform.annotate %op "compilation_info" = %config : {OP}, {PARAM}
  transform.yield
}}"""
ENTRY_FORMS = ("default", "marked", "legacy", "readonly", "several", "arbitrary", "nested", "printing")


@functools.cache
def compiler(target="gfx942", flags=()):
    """Return a worker and its chip, which all the tests of a process share."""
    worker, chip = start_compiler(Target.parse(target), flags)
    atexit.register(worker.close)
    return worker, chip


def case(name):
    return Source(f"{name}.mlir", (CASES / f"{name}.mlir").read_bytes())


def sources(*specs):
    return [s if isinstance(s, Source) else Source(f"spec{i}.mlir", s.encode()) for i, s in enumerate(specs)]


def link(*specs, leave_out=()):
    return compiler()[0].call(link_sources, sources(*specs), leave_out)


def current_public_specs(shared):
    """Return the five public specs that this compiler parses."""
    found = []
    for source in open_specs(sorted((shared / "specs").glob("iree_2026-08_*.mlir"))):
        with contextlib.suppress(InputError):
            link(source)
            found.append(source)
    assert len(found) == 5
    return found


def config(tile):
    """The `reduction` of 1 tells these apart from what the heuristics choose."""
    return f"""#iree_codegen.compilation_info<
    lowering_config = #iree_gpu.lowering_config<{{
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
      reduction = [0, 0, 1], subgroup = [{tile // 32}, 1, 0], workgroup = [{tile}, 32, 0]}}>,
    translation_info = <pipeline = #iree_gpu.pipeline<TileAndFuse>
      workgroup_size = [256, 1, 1] subgroup_size = 64>>"""


def conditions(rows, transposed=False):
    rhs = "(n, k)" if transposed else "(k, n)"
    return f"""%batch, %m, %n, %k = transform.iree.match.contraction %op,
    lhs_type = f16, rhs_type = f16, output_type = f32,
    indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> {rhs}>,
                     affine_map<(m, n, k) -> (m, n)>] : {OP} -> !transform.param<i64>
  transform.iree.match.dims_equal %m, [{rows}] : !transform.param<i64>"""


def matcher(name, checks, attribute):
    return f"""
transform.named_sequence @{name}(%op: {OP} {{transform.readonly}}) -> ({OP}, {PARAM}) {{
  {checks}
  %config = transform.param.constant {attribute} -> {PARAM}
  transform.yield %op, %config : {OP}, {PARAM}
}}"""


def rule(name, rows, tile, transposed=False, helper=None):
    if helper is None:
        return matcher(name, conditions(rows, transposed), config(tile))
    return f"""
transform.named_sequence @{helper}(%op: {OP} {{transform.readonly}}) {{
  {conditions(rows, transposed)}
  transform.yield
}}""" + matcher(name, f"transform.include @{helper} failures(propagate) (%op) : ({OP}) -> ()", config(tile))


def spec(*rules, form="default", extra=""):
    """Wrap rules, each of whose last sequence is its matcher, in one of the `ENTRY_FORMS`."""
    names = [re.findall(r'named_sequence (@"[^"]*"|@\w+)', text)[-1] for text in rules]

    def entry(name, listed, attributes=MARK, first=""):
        pairs = ", ".join(f"{matcher} -> @apply" for matcher in listed)
        return f"""
transform.named_sequence @{name}(%func: {OP} {{transform.consumed}}) -> {OP} {attributes} {{ {first}
  %result = transform.foreach_match in %func {pairs} : ({OP}) -> {OP}
  transform.yield %result : {OP}
}}"""

    def by_hand(effect):
        steps = "".join(
            f"""
  %op{i}, %config{i} = transform.collect_matching {name} in %func : ({OP}) -> ({OP}, {PARAM})
  transform.include @apply failures(suppress) (%op{i}, %config{i}) : ({OP}, {PARAM}) -> ()"""
            for i, name in enumerate(names)
        )
        return f"""
transform.named_sequence @main(%func: {OP} {{transform.{effect}}}) -> {OP} {MARK} {{{steps}
  transform.yield %func : {OP}
}}"""

    entries = {
        "default": entry("__kernel_config", names),
        "marked": entry("main", names),
        "nested": entry("main", names),
        "legacy": entry("__kernel_config", names, ""),
        "printing": entry("main", names, first=f'transform.print %func name = "hi" skip_regions : {OP}'),
        "several": "".join(entry(f"main{i}", [name]) for i, name in enumerate(names)),
        "readonly": by_hand("readonly"),
        "arbitrary": by_hand("consumed"),
    }[form]
    attributes = "transform.with_named_sequence"
    attributes += ", iree_codegen.tuning_spec_with_default_entrypoint" * (form == "default")
    module = f"module @spec attributes {{{attributes}}} {{{extra}{''.join(rules)}{APPLY}{entries}\n}}\n"
    if form != "nested":
        return module
    return f"""module attributes {{{attributes}}} {{ {module.replace(MARK, "")}
transform.named_sequence @__kernel_config(%func: {OP} {{transform.consumed}}) -> {OP} {MARK} {{
  %result = transform.include @spec::@main failures(suppress) (%func) : ({OP}) -> {OP}
  transform.yield %result : {OP}
}} }}"""


def tiles(text, target="gfx942"):
    """Return the tile that each function of the model gets from a spec or the user.

    IREE has been seen to crash here now and then, when its threads share a spec that it read from a path.
    """
    return compiler(target, (ONE_THREAD_FLAG,))[0].call(_tiles, text)


def tiles_in(module):
    found = {}
    for function in find_ops(module, "func.func"):
        printed = function.get_asm(use_local_scope=True)
        if tile := re.search(r"reduction = \[0, 0, 1\].*workgroup = \[(\d+), 32, 0\]", printed):
            found[symbol_name(function).partition("_dispatch")[0]] = int(tile[1])
    return found


@functools.cache
def _model(compiler):
    return dispatch_sources(compiler, Source(str(MODEL)))


def _tiles(compiler, text):
    module = _model(compiler).clone()
    if "tuning_spec_entrypoint" in text:
        with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
            file.write(text)
            file.flush()
            compiler.run_passes(
                module, f"iree-codegen-materialize-tuning-specs{{tuning-spec-path={file.name}}}"
            )
    else:  # That pass drops a spec with no marked entry point.
        compiler.embed_spec(module, compiler.parse(text))
    compiler.run(module, "executable-sources", "executable-configurations")
    return tiles_in(module)
