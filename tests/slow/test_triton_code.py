"""Each kind of kernel compiles for each chip, and IREE makes of it what Triton's own back end would."""

import math
import re
import subprocess
from collections import Counter

import pytest

from specmgr.api import Options
from specmgr.core.records import TRITON
from specmgr.generators.triton import write_kernel
from specmgr.generators.triton.compile import load_kernel, signature_of, triton_options
from specmgr.iree import release
from specmgr.iree.ptx import find_ptxas
from specmgr.tuning.plan import make_plan

from support import indexed_models, special_models
from support.models import compiled, matmul
from support.rewritable_models import spelt_attention
from support.rewrites import USUAL, lowered, rewriting
from support.spec_kit import compiler
from support.triton_models import MODELS, for_chip, likeliest, scalar_model, triton_task

pytestmark = pytest.mark.triton

AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
ONE_OF_EACH = (
    "bf16",
    "f32",
    "i8",
    "dynamic",
    "nchw",
    "depthwise",
    "causal",
    "softmax",
    "transposition",
    "int4",
)
TILINGS = {
    "f16": {"template": "matmul", "block": (64, 64, 32), "warps": 4, "stages": 2},
    "masked": {"template": "attention", "block": (64, 64), "warps": 4, "stages": 2},
}
MATRIX_INSTRUCTION = re.compile(r"\b(?:v_mfma|v_wmma|mma\.sync|wgmma\.mma_async)[\w.]*")


def builds(name, chip):
    (text, flags), (target, more) = MODELS[name], for_chip(chip)
    return compiled(likeliest(text, target, (*flags, *more)), target, (*flags, *more))


@pytest.mark.parametrize("chip", [*AMD, "sm_80", "sm_90a"])
def test_each_kind_compiles_and_its_likeliest_tiling_is_not_rejected_for_spilling(chip):
    names = {"gfx942": MODELS, "sm_90a": MODELS}.get(chip, ONE_OF_EACH)
    if chip == "sm_90a" and not release.is_at_least("3.14"):
        # Its LLVM aborts on most tilings of this convolution, whose indices are small enough to be divided in pairs.
        names = names.keys() - {"padded"}
    # Triton 3.6 unpacks four-bit weights badly on RDNA 3.
    spills = {name: builds(name, chip).resources.spill_bytes for name in names}
    assert {name: size for name, size in spills.items() if size > Options().max_spill_bytes}.keys() <= {
        "int4"
    }


def own_build(_, candidate):
    """Compile a kernel with Triton alone, and return its assembly and its metadata."""
    import triton

    graph, knobs = candidate.dispatch.graph, candidate.config.knobs
    signature, kernel = signature_of(graph), load_kernel(write_kernel(candidate.dispatch, knobs).text)
    facts = {(n,): [list(fact) for fact in own.items()] for n, (_, own) in enumerate(signature.values())}
    source = triton.compiler.ASTSource(kernel, {name: own[0] for name, own in signature.items()}, attrs=facts)
    device, options = triton_options(graph.target, knobs)
    done = triton.compile(
        source, device, options | {"ptx_version": None} if "ptx_version" in options else options
    )
    return (
        done.asm.get("amdgcn") or done.asm["ptx"],
        done.metadata.shared,
        done.metadata.num_warps * device.warp_size,
    )


@pytest.mark.parametrize("name", TILINGS)
@pytest.mark.parametrize("chip", [*AMD, "sm_80", "sm_90a"])
def test_the_code_has_the_shared_memory_threads_and_instructions_of_triton_s_own(chip, name, tmp_path):
    target, flags = for_chip(chip)
    candidate = likeliest(MODELS[name][0], target, flags, **TILINGS[name])
    dumping = (*flags, f"--iree-hal-dump-executable-files-to={tmp_path}")
    artifact = compiled(candidate, target, dumping)
    [ours] = (path.read_text() for path in tmp_path.iterdir() if path.suffix in (".rocmasm", ".ptx"))
    theirs, shared_bytes, threads = compiler(target)[0].call(own_build, candidate)
    assert artifact.resources.shared_bytes == shared_bytes > 0
    assert artifact.kernels[0].block == (threads, 1, 1)
    ours_used, theirs_used = (Counter(MATRIX_INSTRUCTION.findall(text)) for text in (ours, theirs))
    assert ours_used.keys() == theirs_used.keys() != set()
    assert not re.search(r"\b(s_swappc|call\.uni)", ours)  # The kernel was inlined.
    assert re.search(r"%ctaid\.x|\.amdhsa_system_sgpr_workgroup_id_x 1", ours)


@pytest.mark.parametrize("chip", ["gfx942", "sm_80"])
@pytest.mark.parametrize(
    "name",
    [
        "masked scatter",
        "sum of repeated slices",
        "copy out of a slice",
        "copy to an offset that is read",
        "result at a dynamic offset",
    ],
)
def test_nothing_but_the_kernel_writes_a_tensor_that_is_updated_in_place(chip, name, tmp_path):
    threads = compiler(chip)[1].subgroup_sizes[0]
    task, space = triton_task((case := indexed_models.CASES[name]).text, chip, inputs=case.inputs)
    config = space.config({"template": "pointwise", "block": (threads,), "warps": 1})
    candidate = task.candidate(task.representative, config)
    compiled(candidate, chip, (f"--iree-hal-dump-executable-files-to={tmp_path}",))
    [code] = (path.read_text() for path in tmp_path.iterdir() if path.suffix in (".rocmasm", ".ptx"))
    assert (
        len(re.findall(r"\b(?:(?:st|atom|red)\.|(?:buffer|global|flat|scratch)_(?:store|atomic))", code)) == 1
    )


@pytest.mark.parametrize("chip", ["gfx942", "sm_90a"])
def test_every_fine_knob_compiles_and_changes_the_code(chip):
    (target, flags), text = for_chip(chip), matmul(4096, 4096, 512)
    tiling = {"template": "matmul", "block": (128, 128, 32), "warps": 4, "stages": 2}
    fine = triton_task(text, target, flags)[1].fine(tiling)
    assert {"group", "persistent", *(("mfma", "kpack", "waves_per_eu") if chip in AMD else ())} <= fine.keys()

    def digest(**knobs):
        return compiled(likeliest(text, target, flags, **tiling | knobs), target, flags).digest

    plain = digest()
    assert [
        knob for knob, values in fine.items() if all(digest(**{knob: own}) == plain for own in values)
    ] == []


def hopper_ptx(text, flags, knobs, folder):
    target, more = for_chip("sm_90a")
    flags = (*flags, *more)
    compiled(
        likeliest(text, target, flags, **knobs),
        target,
        (*flags, f"--iree-hal-dump-executable-files-to={folder}"),
    )
    [ptx] = folder.glob("*.ptx")
    return ptx


def test_ptxas_lets_the_products_of_a_sum_that_is_rounded_overlap(tmp_path):
    text = """func.func @main(%a: !torch.vtensor<[1000,2048],f16>, %b: !torch.vtensor<[2048,256],f16>)
    -> !torch.vtensor<[1000,256],f16> {
  %c = torch.aten.mm %a, %b : !torch.vtensor<[1000,2048],f16>, !torch.vtensor<[2048,256],f16>
      -> !torch.vtensor<[1000,256],f16>
  %d = torch.aten.relu %c : !torch.vtensor<[1000,256],f16> -> !torch.vtensor<[1000,256],f16>
  return %d : !torch.vtensor<[1000,256],f16>
}"""
    ptx = hopper_ptx(text, (), {"block": (64, 64, 128), "warps": 4, "stages": 4}, tmp_path)
    command = [find_ptxas(), "-arch=sm_90a", "-v", ptx, "-o", tmp_path / "cubin"]
    assert "wgmma" in ptx.read_text()
    assert "serialized" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_ptxas_is_told_not_to_unroll_the_loop_of_a_matmul_for_hopper(tmp_path):
    knobs = {"template": "matmul", "block": (128, 256, 32), "warps": 8, "stages": 4}
    assert '.pragma "nounroll"' in hopper_ptx(matmul(256, 256, 1024), (), knobs, tmp_path).read_text()


@pytest.mark.parametrize(("element", "is_fused"), [("f16", True), ("f32", False)])
def test_a_product_and_a_sum_are_fused_only_where_the_result_has_16_bits(tmp_path, element, is_fused):
    body = "%t = arith.mulf %x0, %x1 : f32\n%u = arith.addf %t, %x0 : f32\n"
    body += "%y = arith.truncf %u : f32 to f16" if is_fused else "%y = math.absf %u : f32"
    ptx = hopper_ptx(scalar_model(body, output=element), (), {}, tmp_path).read_text()
    assert ("fma.rn.f32" in ptx) == is_fused


def test_the_largest_tiling_of_an_attention_has_room_for_its_bias(tmp_path):
    text = spelt_attention("mul", "whole bias", length=512)
    target, flags = for_chip("sm_90a")
    dispatches = lowered(text, flags := rewriting(tmp_path, text, (*USUAL, *flags)), target).dispatches
    [task] = (
        one
        for one in make_plan(dispatches, compiler(target)[1]).tasks
        if one.representative.kind == "attention"
    )
    space = task.spaces[TRITON]
    largest = max(space.tilings, key=lambda own: math.prod(own["block"]) * own["stages"])
    assert compiled(task.candidate(task.representative, space.config(largest)), target, flags).kernels


def test_the_weights_of_a_joined_product_are_copied_in_whole_vectors(tmp_path):
    knobs = {"template": "matmul", "block": (64, 64, 64), "warps": 4, "stages": 3}
    ptx = hopper_ptx(
        special_models.shared_left_operand(), special_models.HORIZONTAL, knobs, tmp_path
    ).read_text()
    assert "m64n128k16" in ptx and "cp.async.cg" in ptx and "ld.global" not in ptx


def test_even_a_small_matmul_is_offered_the_matrix_instructions():
    tilings = triton_task(matmul(128, 128, 128, "f32"))[1].tilings
    assert "matmul" in {tiling["template"] for tiling in tilings}
