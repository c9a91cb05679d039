"""Which defaults are compared with the CPU, and how closely."""

from types import SimpleNamespace

import pytest

from specmgr.core import numerics
from specmgr.core.records import IREE, TRITON, Trial
from specmgr.tuning.dispatch_checks import DispatchChecks
from specmgr.tuning.task import DefaultCheck, TaskState

from support import special_models
from support.models import compiler, matmul, read
from support.triton_models import scalar_model, triton_task


def checks_for(size):
    """Return the checks of one matmul, its task, and the dispatches that the CPU has been asked for."""
    task, asked = triton_task(matmul(size, size, size))[0], []
    state = TaskState(task, {}, None)
    context = SimpleNamespace(
        chip=compiler()[1],
        evaluator=None,
        can_run=lambda _: True,
        reference_of=lambda dispatch: asked.append(dispatch) or "there is no CPU",
    )
    scheduler = SimpleNamespace(
        latest_like=lambda dispatch: (state, dispatch),
        in_doubt=lambda _: False,
        check_defaults=lambda _: None,
    )
    return DispatchChecks(context, scheduler), state, asked


def end_trial(state, generator, status):
    space = state.task.spaces[generator]
    state.tell(Trial(state.task.representative.id, space.config(space.likeliest), status))


@pytest.mark.triton
def test_a_large_default_waits_for_a_kernel_that_agrees_with_it():
    checks, state, asked = checks_for(1024)
    end_trial(state, IREE, "ok")
    checks.start(state.task.members, is_searching=True)
    assert checks.awaits_kernels
    end_trial(state, TRITON, "ok")
    checks.start(state.task.members, is_searching=True)
    assert not checks.awaits_kernels and not checks.doubts(state.task.members) and not asked


@pytest.mark.triton
@pytest.mark.parametrize(("size", "status"), [(1024, "wrong_result"), (1024, "spills"), (64, "ok")])
def test_any_other_default_meets_the_cpu(size, status):
    checks, state, asked = checks_for(size)
    end_trial(state, TRITON, status)
    checks.start(state.task.members, is_searching=True)
    assert (
        checks.doubts(state.task.members)
        and asked == [state.task.representative]
        and not checks.awaits_kernels
    )


@pytest.mark.triton
def test_no_kernel_overrules_the_cpu():
    checks, state, _ = checks_for(1024)
    checks.start(state.task.members)
    end_trial(state, TRITON, "ok")
    assert checks.doubts(state.task.members)


@pytest.mark.triton
def test_a_default_that_has_been_repaired_is_no_longer_waited_for():
    checks, state, _ = checks_for(1024)
    checks.start(state.task.members, is_searching=True)
    repair = state.task.space.config(state.task.space.likeliest)
    state.task, state.check = (
        state.task.with_baseline(repair, "it is wrong"),
        DefaultCheck("it is wrong", repair),
    )
    checks.start(state.task.members, is_searching=True)
    assert not checks.awaits_kernels


@pytest.mark.parametrize("can_run", [True, False])
def test_a_known_repair_that_only_the_baseline_needs_is_left_to_the_race(can_run):
    lowering = read(special_models.pointwise_convolution(), "sm_80")
    dispatches = [one for one in lowering.dispatches if one.work.matmul_flops]
    context = SimpleNamespace(chip=compiler("sm_80")[1], can_run=lambda _: can_run)
    scheduler = SimpleNamespace(latest_like=lambda _: None, check_defaults=lambda _: None)
    assert bool(DispatchChecks(context, scheduler).doubts(dispatches)) != can_run


def test_a_result_that_passes_through_a_narrower_type_gets_the_tolerance_of_that():
    total = "%sum = arith.addf %x0, %x1 : f32\n"
    rounded = f"{total}%half = arith.truncf %sum : f32 to f16\n%y = arith.extf %half : f16 to f32"
    exact, narrow = (read(scalar_model(body)).dispatches for body in (total.replace("%sum", "%y"), rounded))
    assert numerics.tolerance(exact) < 1e-3 < numerics.tolerance(narrow)
