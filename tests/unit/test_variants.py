"""Whole runs of `tune --pipeline` on made-up lowerings, whose dispatches have known times."""

import contextlib
import json
import shlex
import sqlite3
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from specmgr.api import InputError, Options, tune
from specmgr.cli.summary import variant_lines
from specmgr.core.errors import LoweringError, SpecmgrError
from specmgr.core.records import DEFAULT
from specmgr.iree.pipeline_options import USUAL_WITH_TRITON, available_options
from specmgr.iree.target import Chip
from specmgr.measure.records import CompiledModel, ModelRace
from specmgr.measure.replay import Recorded, ReplayCompiler, ReplayRunner
from specmgr.specs.build import Build
from specmgr.tuning.pipeline.variants import Moves

from support import toy_variants
from support.toy_variants import FLAGS, kernel, stand_in
from support.toys import CHIP, WRONG

O3 = {"aggressive-fusion", "generalize-matmul", "propagate-transposes", "outer-concat"}
CPU = Chip("cpu", "znver4")


class WrongAsAWhole(ReplayCompiler):
    def build(self, *arguments, **keywords):
        return ReplayCompiler(self.lowering, lambda *_: WRONG).build(*arguments, **keywords)


class NotCompiling(ReplayCompiler):
    def build(self, *_, **__):
        return CompiledModel(None, "it does not compile: out of stack", 0.0)


class SlowAsAWhole(ReplayCompiler):
    def build(self, *arguments, **keywords):
        return ReplayCompiler(self.lowering, lambda *_: Recorded([5000.0])).build(*arguments, **keywords)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Tune a model whose dispatches, and whose compiler, are functions of the names of the options that are on."""
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "model.mlir").write_text("module {}")

    def tuned(
        dispatches_under,
        compiler_under=lambda on: ReplayCompiler,
        events=None,
        chip=CPU,
        splits=lambda on: 0,
        **options,
    ):
        user_flags = tuple(options.get("compiler_flags", ()))

        stand_in(monkeypatch, chip, dispatches_under, compiler_under, splits, user_flags)
        usual = {
            "search": "random",
            "trials": 12,
            "output": tmp_path / "m.mlir",
            "db": tmp_path / "trials.db",
        }
        return tune(model, Options(**usual | {"pipeline": True} | options), **(events or {}))

    return tuned


def chosen(result):
    [variant] = (one for one in result.pipeline.tried if one.status == "chosen")
    assert variant.flags == result.pipeline.flags
    return set(variant.options)


def failed(result):
    return {one.options: one.reason for one in result.pipeline.tried if one.status == "failed"}


def needs_both(on):
    if {"im2col", "data-tiling"} <= on:
        return [kernel("shared", 30, 10), kernel("packed", 100, 80)]
    return [kernel("shared", 30, 10), kernel("gathered" if "im2col" in on else "direct", 500, 400)]


def test_two_options_that_do_nothing_alone_are_found_and_each_has_its_reason(run, tmp_path):
    result = run(needs_both)
    assert chosen(result) == {"im2col", "data-tiling"}
    assert [option.reason[:32] for option in result.pipeline.options] == [
        "without it, the kernels take 4.5"
    ] * 2
    assert (result.model.baseline_us, round(result.model.tuned_us, -1)) == (530, 90)
    saved = Build.load(tmp_path / "m.flags")
    assert (saved.flags, saved.spec.name) == (result.pipeline.flags, str(tmp_path / "m.mlir"))
    assert "@m.flags" in shlex.split(result.command)
    assert f"// options: {' '.join(result.pipeline.flags)}\n" in (tmp_path / "m.mlir").read_text()


def test_a_dispatch_that_variants_share_makes_each_trial_once(run, tmp_path):
    result = run(needs_both)
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as store:
        repeats = "SELECT count(*) FROM trials WHERE config != '' GROUP BY dispatch_key, config_key"
        assert set(store.execute(repeats)) == {(1,)}
        assert store.execute("SELECT count(*) FROM runs").fetchone() == (1,)
    assert result.dispatches[0].trials == {"ok": 12} and result.dispatches[0].reused == 0


def test_the_variant_that_is_faster_untuned_loses_to_the_one_that_is_faster_tuned(run):
    def dispatches(on):
        if "im2col" in on:
            return [kernel("tunable", 900, 100)]
        return [kernel("stuck", 200) if "aggressive-fusion" in on else kernel("plain", 400, 300)]

    assert chosen(run(dispatches)) == {"im2col"}


def test_the_options_of_a_group_that_earn_nothing_are_dropped(run):
    result = run(lambda on: [kernel("fused", 100) if "aggressive-fusion" in on else kernel("plain", 400)])
    assert chosen(result) == {"aggressive-fusion"}
    assert next(one for one in result.pipeline.tried if set(one.options) == O3).status == "duplicate"
    assert result.spec is None and Path(result.pipeline.file).read_text().split() == [
        *FLAGS["aggressive-fusion"]
    ]


def test_a_small_gain_is_not_charged_for_the_options_of_its_group_that_are_dropped(run):
    def dispatches(on):
        return [
            kernel("fused", 940) if {"reshape-movement", "generalize-matmul"} <= on else kernel("plain", 1000)
        ]

    result = run(
        lambda on: [replace(one, ops=(replace(one.op, kind="contraction"),)) for one in dispatches(on)]
    )
    assert chosen(result) == {"reshape-movement", "generalize-matmul"}
    assert all("1.06 times" in option.reason for option in result.pipeline.options)


def test_minor_options_that_help_apart_are_combined(run):
    def dispatches(on):
        return [kernel(name[:4], 100 if name in on else 200) for name in ("fuse-padding", "early-truncation")]

    assert chosen(run(dispatches)) == {"fuse-padding", "early-truncation"}


def test_an_option_whose_gain_could_be_noise_is_left_out(run):
    result = run(lambda on: [kernel("other", 995) if "im2col" in on else kernel("plain", 1000)])
    assert chosen(result) == set() and result.pipeline.options == ()


def test_kernels_that_are_faster_do_not_count_if_the_whole_model_is_slower(run):
    def dispatches(on):
        return [kernel("other", 100) if "im2col" in on else kernel("plain", 1000, 500)]

    result = run(dispatches, lambda on: SlowAsAWhole if "im2col" in on else ReplayCompiler)
    assert chosen(result) == set() and result.model.tuned_us < 600


def test_the_users_flags_are_the_baseline_and_are_not_tried_again(run):
    result = run(needs_both, compiler_flags=FLAGS["im2col"])
    assert chosen(result) == {"data-tiling"}
    assert not any("im2col" in one.options for one in result.pipeline.tried)
    assert Path(result.pipeline.file).read_text().split()[:2] == [*FLAGS["im2col"], *FLAGS["data-tiling"]]


def test_an_option_that_changes_results_is_tried_only_when_it_is_allowed_by_name(run):
    def dispatches(on):
        return [kernel(name[:4], 100 if name in on else 200) for name in ("fast-min-max", "reassociate-sums")]

    assert chosen(run(dispatches)) == set()
    assert chosen(run(dispatches, allow=["fast-min-max"])) == {"fast-min-max"}


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("lowering", "IREE's compiler hung"),
        ("kernel", "crashing_1_0 crashed: an illegal address"),
        (NotCompiling, "it does not compile: out of stack"),
        (WrongAsAWhole, "element 0 differs"),
    ],
)
def test_a_variant_that_fails_costs_only_itself_and_is_listed(run, trouble, reason):
    def dispatches(on):
        if "im2col" not in on:
            return [kernel("fused", 200) if "aggressive-fusion" in on else kernel("plain", 400)]
        if trouble == "lowering":
            raise LoweringError("IREE's compiler hung")
        return [kernel("crashing" if trouble == "kernel" else "tempting", 1)]

    result = run(dispatches, lambda on: trouble if "im2col" in on and callable(trouble) else ReplayCompiler)
    assert chosen(result) == {"aggressive-fusion"} and result.model.tuned_us == 200
    assert reason in failed(result)["im2col",]


@pytest.mark.parametrize("trouble", ["lowering", "building"])
def test_when_only_a_variant_compiles_the_run_says_so_and_hands_it_over(run, trouble):
    def dispatches(on):
        if trouble == "lowering" and "im2col" not in on:
            raise LoweringError("no pattern for this convolution")
        return [kernel("gathered" if "im2col" in on else "direct", 100, 50)]

    result = run(dispatches, lambda on: ReplayCompiler if "im2col" in on else NotCompiling)
    assert chosen(result) == {"im2col"} and result.spec and not result.failed
    assert any("fails with your flags alone, but works with im2col" in w for w in result.warnings)


@pytest.mark.parametrize(
    ("chip", "own", "expected"),
    [(CPU, "plain", set()), (CPU, "broken", {"im2col"}), (CHIP, "plain", {"im2col"})],
)
def test_a_default_that_the_options_break_is_repaired_on_a_gpu_and_seldom_on_the_cpu(
    run, chip, own, expected
):
    def dispatches(on):
        return [kernel("brokentoo", 100, 50) if "im2col" in on else kernel(own, 400, 300)]

    result = run(dispatches, chip=chip)
    assert chosen(result) == expected
    assert expected or "out of stack" in failed(result)["im2col",]


def test_a_wrong_default_that_is_found_after_the_options_are_chosen_is_repaired_in_the_baseline_too(
    run, monkeypatch
):
    phases, late = set(), kernel("late", 30, 10)

    def is_wrong(dispatch, artifact):
        return dispatch.name == late.name and not (artifact.digest or dispatch.baseline.is_repair)

    def trial(self, dispatch, launch, default, artifact, best_us, real=ReplayRunner.trial):
        disagrees = "searching" in phases and is_wrong(dispatch, default) and artifact.digest
        return WRONG.failure if disagrees else real(self, dispatch, launch, default, artifact, best_us)

    class Compiler(ReplayCompiler):
        def build(self, spec, expected=(), *more):
            built = super().build(spec, expected, *more)
            has_rule = any(dispatch.name == late.name and config != DEFAULT for dispatch, config in expected)
            return replace(built, vmfb=built.vmfb + (b"right" if has_rule else b"wrong"))

    def race_models(self, job, real=ReplayRunner.race_models):
        outputs = [module[-5:] for module in job.modules]
        if "searching" not in phases or len(set(outputs)) == 1:
            return real(self, job)
        return ModelRace(tuple(None if own == outputs[0] else WRONG.failure for own in outputs))

    monkeypatch.setattr(ReplayRunner, "trial", trial)
    monkeypatch.setattr(ReplayRunner, "race_models", race_models)
    monkeypatch.setattr(
        ReplayRunner, "check_against", lambda _, d, __, code: is_wrong(d, code) and WRONG.failure
    )
    result = run(
        lambda on: [late, kernel("gathered", 100) if "im2col" in on else kernel("direct", 500)],
        lambda on: Compiler,
        {"on_progress": lambda progress: phases.add(progress.phase)},
        chip=CHIP,
        trials=200,
    )
    assert "MISCOMPILES" in result.dispatches[0].reason
    assert chosen(result) == {"im2col"} and result.model.outputs_match and result.spec


def test_the_choice_and_the_budget_are_logged(run, caplog):
    with caplog.at_level("INFO", logger="specmgr"):
        run(needs_both, budget_s=60)
    assert {"specmgr.tuning.scheduler", "specmgr.tuning.budget"} <= {record.name for record in caplog.records}
    assert any("is chosen" in line and "im2col" in line for line in caplog.messages)
    for step in ("searching begins", "first trial", "racing begins", "race of 2 whole models"):
        assert any(step in line for line in caplog.messages)


def test_a_model_that_no_variant_can_lower_is_an_error_that_names_the_cause(run):
    def dispatches(on):
        raise LoweringError("no pattern for this convolution")

    with pytest.raises(InputError, match=r"no pattern for this convolution\n.*under any options"):
        run(dispatches)


@pytest.mark.parametrize("signal", ["stop", "hurry"])
@pytest.mark.parametrize("after", [0, 3, 20])
def test_a_run_that_is_interrupted_while_it_chooses_leaves_a_build_that_is_no_slower(run, signal, after):
    event, lowered = threading.Event(), []

    def dispatches(on):
        lowered.append(on)
        if len(lowered) > after:
            event.set()
        return needs_both(on)

    result = run(dispatches, events={signal: event})
    if chosen(result) or result.spec:
        assert result.model.baseline_us == 530 > result.model.tuned_us
    else:
        assert Path(result.pipeline.file).read_text() == ""  # The user's own flags, with no spec.
    assert result.interrupted
    assert set(result.pipeline.flags) <= set(Path(result.pipeline.file).read_text().split())
    assert chosen(result) >= {"im2col", "data-tiling"} or not chosen(result)


def test_a_dry_run_lists_the_distinct_variants_and_writes_nothing(run, tmp_path):
    result = run(needs_both, dry_run=True)
    distinct = [one.options for one in result.pipeline.tried if one.status == "distinct"]
    both = ("data-tiling", "im2col")
    # The microkernels act after the dispatches are made, so they count as a change.
    assert distinct == [(), both, ("im2col",), (*both, "cpu-microkernels")]
    assert [path.name for path in tmp_path.iterdir()] == ["model.mlir"]


def test_an_option_that_only_saves_submissions_is_chosen_once_it_is_allowed(run):
    def splits(on):
        return 0 if "strip-assertions" in on else 30

    class WithHostTime(ReplayCompiler):
        def build(self, *arguments, **keywords):
            host = kernel("host", 1 + 50 * self.lowering.extra_submissions)
            lowering = replace(self.lowering, dispatches=(*self.lowering.dispatches, host))
            return ReplayCompiler(lowering, self.recording).build(*arguments, **keywords)

    def tuned(**options):
        return run(lambda on: [kernel("only", 1000, 500)], lambda on: WithHostTime, splits=splits, **options)

    kept = tuned()
    [warning] = (warning for warning in kept.warnings if "outside its kernels" in warning)
    assert chosen(kept) == set() and warning.startswith("75%") and "--iree-opt-strip-assertions" in warning
    stripped = tuned(allow=["strip-assertions"])
    assert chosen(stripped) == {"strip-assertions"}
    assert not any("outside its kernels" in warning for warning in stripped.warnings)


def test_a_knob_narrows_the_space_of_every_variant(run, tmp_path):
    assert chosen(run(needs_both, knobs=["reduction=4"])) == {"im2col", "data-tiling"}
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as store:
        rows = store.execute("SELECT knobs FROM trials WHERE config != ''").fetchall()
    assert len(rows) > 12 and {tuple(json.loads(knobs)["reduction"]) for (knobs,) in rows} == {(4,)}
    with pytest.raises(InputError, match="no config has that value"):
        run(needs_both, knobs=["reduction=3"])


def test_options_are_not_added_again_to_a_leader_that_has_only_lost_idle_ones(run):
    result = run(lambda on: [kernel("fused", 100) if "aggressive-fusion" in on else kernel("plain", 400)])
    assert sum("early-truncation" in one.options for one in result.pipeline.tried) == 1


@pytest.mark.parametrize(("trials", "steps"), [(2, 1), (12, 4)])
def test_with_few_trials_options_are_added_in_one_step(run, trials, steps):
    chain = ["fuse-padding", "early-truncation", "collapse-across-expands", "fuse-padding-into-producers"]

    def dispatches(on):
        count = next((index for index, name in enumerate(chain) if name not in on), len(chain))
        return [kernel("link", 1000 // 2**count)]

    assert chosen(run(dispatches, trials=trials)) == set(chain[:steps])


@pytest.fixture
def clock(monkeypatch):
    """Give a run's clock, as a list of one reading, which moves only if the test moves it."""
    now = [time.monotonic()]
    monkeypatch.setattr("specmgr.core.deadline.time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest.mark.parametrize(("load_s", "is_raced"), [(1, True), (16, False)])
def test_variants_race_as_whole_models_only_if_the_budget_has_room(run, clock, monkeypatch, load_s, is_raced):
    def race_models(self, job, real=ReplayRunner.race_models):
        clock[0] += load_s
        return real(self, job)

    monkeypatch.setattr(ReplayRunner, "race_models", race_models)
    result = run(needs_both, events={"started": clock[0]}, budget_s=60)
    assert chosen(result) == {"im2col", "data-tiling"} and result.model.outputs_match
    assert any(one.model_us for one in result.pipeline.tried) == is_raced and result.elapsed_s <= 66


def test_a_leader_that_had_no_race_is_withdrawn_if_the_model_is_wrong_with_it(run, monkeypatch):
    monkeypatch.setattr("specmgr.tuning.pipeline.halving.Halving._has_time_to_race", lambda *_: False)
    result = run(needs_both, lambda on: WrongAsAWhole if on else ReplayCompiler)
    assert not chosen(result) and result.model.outputs_match


@pytest.mark.parametrize(("compiler", "status"), [(SlowAsAWhole, "not_faster"), (WrongAsAWhole, "failed")])
def test_withdrawn_options_are_named_and_have_not_failed_if_they_only_lost(
    run, monkeypatch, compiler, status
):
    monkeypatch.setattr("specmgr.tuning.pipeline.halving.Halving._has_time_to_race", lambda *_: False)
    result = run(needs_both, lambda on: compiler if on else ReplayCompiler)
    [leader] = (one for one in result.pipeline.tried if set(one.options) == {"im2col", "data-tiling"})
    name, printed = " + ".join(leader.options), "\n".join(variant_lines(result.pipeline))
    assert leader.status == status and f"({name}) are not used" in result.warnings[0]
    assert (f"{name} led at first, but was slower" in printed) == (status == "not_faster")


def test_a_variant_s_failure_names_its_dispatch_without_the_function(run, monkeypatch):
    def recording(dispatch, config, real=toy_variants.recording):
        return real(replace(dispatch, name=dispatch.name.removeprefix("main_dispatch_0")), config)

    def dispatches(on):
        crashing = kernel("crashing", 1)
        return [replace(crashing, name=f"main_dispatch_0{crashing.name}") if on else kernel("plain", 400)]

    monkeypatch.setattr(toy_variants, "recording", recording)
    assert {reason.split()[0] for reason in failed(run(dispatches)).values()} == {"0crashing_1_0"}


def test_with_no_time_limit_only_a_few_variants_are_built_if_all_fail_as_whole_models(run):
    built = set()

    def compiler_under(on):
        class Counting(NotCompiling):
            def build(self, *arguments, **keywords):
                built.add(frozenset(on))
                return super().build(*arguments, **keywords)

        return Counting

    with contextlib.suppress(SpecmgrError):
        run(
            lambda on: [kernel(name.replace("-", ""), 100 if name in on else 200) for name in sorted(O3)],
            compiler_under,
            trials=2,
        )
    assert len(built) <= 13


def test_the_options_that_the_user_allows_join_the_usual_sets_and_only_one_demotion_does():
    allowed = ["strip-assertions", "demote-to-f16", "demote-to-bf16"]
    sets = Moves(available_options("cuda", ["contraction"], (), allowed)).usual(USUAL_WITH_TRITON)
    risky = [{option.name for option in own if option.risk} for own in sets]
    assert risky == [set()] * 3 + [{"strip-assertions", "demote-to-f16"}] * 3


@pytest.fixture
def short_run(run, policy):
    """The budget is too short to compare variants by their kernels."""
    policy(cpu_comparing_s_per_dispatch=1e6)
    return lambda *model: run(*model, budget_s=300)


def test_a_short_run_on_the_cpu_races_whole_variants_and_tunes_only_the_winner(short_run, tmp_path):
    result = short_run(needs_both)
    assert chosen(result) == {"im2col", "data-tiling"}
    assert (result.model.baseline_us, round(result.model.tuned_us, -1)) == (530, 90)
    own, *others = result.pipeline.tried
    assert (own.status, own.model_us, own.tuned_us) == ("not_faster", 530, None)
    assert "not_reached" in {one.status for one in others}
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as db:
        assert db.execute("select count(*) from trials").fetchone()[0] <= 2 * (12 + 1)


@pytest.mark.parametrize("compiler", [WrongAsAWhole, NotCompiling, SlowAsAWhole])
def test_a_short_run_on_the_cpu_keeps_the_user_s_flags_if_the_likely_variant_is_bad(short_run, compiler):
    result = short_run(needs_both, lambda on: compiler if "data-tiling" in on else ReplayCompiler)
    assert chosen(result) == set() and round(result.model.tuned_us, -2) == 400


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_size_of_input_that_is_not_tuned_is_named_before_any_trial(run, pipeline):
    class Uncovered(ReplayCompiler):
        def __init__(self, lowering, recording):
            super().__init__(replace(lowering, uncovered_input="1x128xi64"), recording)

    seen = []
    result = run(needs_both, lambda on: Uncovered, {"on_progress": seen.append}, pipeline=pipeline)
    [warning] = (warning for warning in result.warnings if "add `--at 1x128xi64`" in warning)
    assert next(progress for progress in seen if warning in progress.warnings).trials == 0
