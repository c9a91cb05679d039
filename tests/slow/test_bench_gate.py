"""`bench --fail-if-slower` and `--vmfb`, with modules from stock `iree-compile`."""

import json

import pytest

from specmgr.api import InputError, ModelOptions, Timing, bench
from specmgr.iree.target import Target

from support.models import elementwise, matmul, write
from support.runs import KERNEL, SLOW_DEFAULT, spec_with, stock
from support.served import WIDTH, decoder

QUICK = Timing(warmup_ms=1, rep_ms=5)


@pytest.fixture
def built(tmp_path):
    def build(text, name, *flags, target="cpu"):
        model, vmfb = write(tmp_path, text, f"{name}.mlir"), tmp_path / f"{name}.vmfb"
        stock("iree-compile", model, *Target.parse(target).flags, *flags, "-o", vmfb)
        return vmfb

    return build


def test_a_loss_in_one_call_fails_the_gate_though_the_run_hides_it(hip, cli, tmp_path):
    hip.set(kernels="1024,model-slow")
    model = write(tmp_path, KERNEL + elementwise(name="scale"))
    spec = write(tmp_path, spec_with(KERNEL, 1024), "slow.mlir")
    arguments = ["--spec", spec.name, "--call", "main", "--call", "scale:1000000", "--rep", 5, "--json"]
    done = cli("bench", model, *arguments, "--fail-if-slower", 50, status=1)
    gates = {row["function"]: row["gate"] for row in json.loads(done.stdout)["results"] if row["spec"]}
    assert gates["main"] == "slower" != gates[None]
    assert "longer than the baseline in @main, and the limit is 50%" in done.stderr


def test_stock_modules_race_unless_they_are_of_another_model(built, tmp_path):
    text = matmul(192, 192, 192, "f32")
    empty = text.partition(" -> ")[0] + " { return }"
    vmfbs = [
        built(text, "slow", *SLOW_DEFAULT),
        built(matmul(8, 8, 8, "f32"), "small"),
        built(empty, "empty"),
    ]
    options = ModelOptions(target="cpu", timing=QUICK)
    result = bench(write(tmp_path, text), (), options, vmfbs=vmfbs, fail_if_slower=1e6)
    _, slow, small, nothing = result.results
    assert (slow.name, slow.gate) == (str(vmfbs[0]), "passed") and slow.speedup < 1
    assert "shape" in small.problem and "has 0 results, not 1" in nothing.problem and result.failed


def test_a_module_that_cannot_race_is_refused(built, tmp_path):
    options = ModelOptions(target="cpu", calls=(f"prefill,3x{WIDTH}", "decode"))
    for vmfb, message in [
        (built(decoder(), "stock"), "has state, and .* lacks the functions that reset it"),
        (built(elementwise(), "other"), "has no function @prefill"),
        (built(elementwise(), "gpu", target="gfx942"), "is for gfx942, but the target is cpu"),
        (write(tmp_path, decoder(), "text.vmfb"), "is not a module that this release of IREE can load"),
    ]:
        with pytest.raises(InputError, match=message):
            bench(write(tmp_path, decoder()), (), options, vmfbs=[vmfb])


def test_a_gate_with_nothing_to_judge_is_refused(tmp_path):
    with pytest.raises(InputError, match="nothing to judge"):
        bench(write(tmp_path, KERNEL), fail_if_slower=5)
