"""The flags that name a spec take effect on each target, and cannot deadlock IREE."""

import re
import shlex

import pytest

from specmgr.api import check, link
from specmgr.core.files import Source
from specmgr.generators.rules import emit_spec
from specmgr.iree.flags import embedding_pass, passes_flag
from specmgr.iree.release import BUILT_IN_SPEC_FLAG, ONE_THREAD_FLAG, SPEC_PATH_FLAG
from specmgr.iree.target import Target
from specmgr.specs.build import Build, flags_file_text
from specmgr.specs.spec import Stage

from support.models import matmul, tasks, write
from support.runs import configured, stock

BUILT_IN = f"--{BUILT_IN_SPEC_FLAG}"
[EMBEDDING] = passes_flag(embedding_pass("spec.mlir"))


def spec_for(target, options="none"):
    [task] = tasks(matmul(), target)
    text = emit_spec(
        [task.rule(task.space.config(task.space.tilings[0]))], {"target": target, "options": options}
    )
    mark = 'transform.annotate %op0 "by_the_rule" : !transform.any_op\n'
    return text.replace(
        'transform.annotate %op0 "compilation_info"', f'{mark}transform.annotate %op0 "compilation_info"'
    )


@pytest.mark.parametrize(
    ("target", "flags", "name", "embeds"),
    [
        ("cpu", (), "spec.mlir", True),
        ("gfx942", (), "spec.mlir", True),
        ("gfx942", (f"{BUILT_IN}=false",), "spec.mlir", True),
        ("sm_80", (BUILT_IN,), "spec.mlir", True),
        ("gfx942", (BUILT_IN,), "spec.mlir", False),
        ("gfx942", (BUILT_IN, ONE_THREAD_FLAG), "spec.mlir", False),
        ("cpu", (), "spec}.mlir", False),
    ],
)
def test_the_flag_that_can_deadlock_comes_only_with_one_thread(target, flags, name, embeds, tmp_path):
    path = write(tmp_path, "module {}", name)
    build = Build((*Target.parse(target).flags, *flags), {Stage.TUNING: Source(str(path))})
    named = build.naming()
    assert (f"{SPEC_PATH_FLAG}={path}" in named, named.count(ONE_THREAD_FLAG)) == (
        not embeds,
        int(not embeds),
    )
    loaded = Build.load(write(tmp_path, flags_file_text(named), "spec.flags"))
    assert loaded == build and loaded.added_to(build) == build.added_to(loaded) == Build()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "options"), [("cpu", "none"), ("sm_80", "none"), ("gfx942", BUILT_IN)])
def test_link_prints_a_command_that_applies_the_spec(target, options, tmp_path, cli):
    write(tmp_path, matmul())
    told = cli("link", write(tmp_path, spec_for(target, options), "in.mlir"), "-o", "out.mlir").stderr
    command = told.partition("apply it with: ")[2].replace("MODEL", "model.mlir")
    assert (BUILT_IN in shlex.split(command)) == (options == BUILT_IN)
    assert "by_the_rule" in configured(command, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags", "ignored"),
    [
        ("sm_80", [f"{SPEC_PATH_FLAG}=spec.mlir"], True),
        ("gfx942", [BUILT_IN, EMBEDDING], True),
        ("gfx942", [f"{SPEC_PATH_FLAG}=spec.mlir"], False),
    ],
)
def test_check_fails_a_flags_file_whose_spec_iree_ignores(target, flags, ignored, tmp_path):
    write(tmp_path, matmul())
    write(tmp_path, spec_for(target), "spec.mlir")
    file = write(tmp_path, flags_file_text((*Target.parse(target).flags, *flags)), "spec.flags")
    assert (
        "by_the_rule" not in configured("iree-compile model.mlir @spec.flags -o unused", tmp_path)
    ) == ignored
    errors = [found.code for found in check([file]).findings if found.severity == "error"]
    assert errors == ["ignored-spec"] * ignored


@pytest.mark.slow
def test_a_rule_for_a_gpu_leaves_alone_the_ops_that_iree_evaluates_as_constants(tmp_path):
    weight, result = "tensor<128x128xf16>", "tensor<128x128xf32>"
    product = f"ins(LEFT, %w : {weight}, {weight}) outs(%zeros : {result}) -> {result}"
    text = f"""func.func @main(%x: {weight}) -> ({result}, {result}) {{
      %w = arith.constant dense<"0x{"003C0038" * 8192}"> : {weight}
      %zeros = arith.constant dense<0.0> : {result}
      %constant = linalg.matmul {product.replace("LEFT", "%w")}
      %y = linalg.matmul {product.replace("LEFT", "%x")}
      return %constant, %y : {result}, {result}
    }}"""
    [task] = tasks(text, "gfx942")
    tuned = emit_spec([task.rule(task.space.config(task.space.likeliest))])
    unguarded = re.sub(r".*transform.include @gpu_dispatch_has_no_config.*", "", tuned)
    model, flags = write(tmp_path, text), Target.parse("gfx942").flags
    for spec in (tuned, link([write(tmp_path, unguarded, "unguarded.mlir")]).text):
        path = write(tmp_path, spec, "spec.mlir")
        stock(
            "iree-compile",
            model,
            *flags,
            *passes_flag(embedding_pass(str(path))),
            "-o",
            tmp_path / "out.vmfb",
        )
