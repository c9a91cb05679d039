"""Validating a spec on the whole model, in which a rule that won alone may still do harm."""

import re
from pathlib import Path

import pytest

from specmgr.core.deadline import Deadline
from specmgr.core.errors import SpecmgrError
from specmgr.core.records import DEFAULT
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.records import CompiledModel, Race
from specmgr.measure.replay import Recorded, ReplayCompiler, ReplayRunner
from specmgr.results import ModelResult
from specmgr.tuning.budget import Budget
from specmgr.tuning.confirm import Confirmation, ContestantTimes
from specmgr.tuning.proof import Proof
from specmgr.tuning.rules import RuleSelection, with_configs
from specmgr.tuning.validate import Validator

from support.toys import WRONG, replay_context, replay_run, toy_config, toy_dispatch, toy_recording, toy_task

NEW, REPAIR = toy_config(32), toy_config(4)


def validate(names, in_model, compiler=ReplayCompiler, repaired=""):
    """Each named dispatch has won alone. `in_model` says what some of the winners come to in the model."""

    def recording(dispatch, config):
        return (config == NEW and in_model.get(dispatch.name)) or toy_recording(dispatch, config)

    tasks = [toy_task(toy_dispatch(name)) for name in names]
    tasks = [
        task.with_baseline(REPAIR, "it is wrong") if task.representative.name in repaired else task
        for task in tasks
    ]
    times = [{task.representative.id: 1.0} for task in tasks]
    races = [
        Confirmation(t, ContestantTimes(DEFAULT, us), None, ContestantTimes(NEW, us))
        for t, us in zip(tasks, times, strict=True)
    ]
    with replay_context([task.representative for task in tasks], recording, compiler) as context:
        return validated(context, races)


def validated(context, races):
    repaired = [race.task for race in races if race.task.baseline.is_repair]
    matched = {task.matcher: task.members for task in repaired}
    baseline = with_configs(context, context.own, matched, lambda member: member.baseline.config)
    selection = RuleSelection(context, context.own, races, (), {}, repaired)
    proof = Proof(context, ModelBench(context), None, 0, allows_unchecked=False)
    return Validator(selection, proof, Budget(Deadline()), baseline).validate()


def ruled(result):
    return "".join(re.findall(r"@match_(\w+) ->", result.spec or ""))


def rejected(result):
    return {found.task.representative.name: reason for found, reason in result.rejected.items()}


def test_a_spec_that_is_right_and_faster_is_kept_whole():
    result = validate("ab", {})
    assert (ruled(result), result.model, result.warnings) == (
        "ab",
        ModelResult(200, 20, 10, "faster", True, True, interval=(10, 10)),
        [],
    )


@pytest.mark.parametrize("culprits", ["a", "e", "bd", "abcde"])
def test_exactly_the_rules_that_make_the_model_wrong_are_dropped(culprits):
    result = validate("abcde", dict.fromkeys(culprits, WRONG))
    assert rejected(result) == dict.fromkeys(culprits, "the model's run differs: element 0 differs")
    assert ruled(result) == "".join(name for name in "abcde" if name not in culprits)
    assert len(result.warnings) == len(culprits)


def test_of_two_rules_that_fail_only_together_the_later_is_dropped():
    class Clashing(ReplayCompiler):
        def build(self, spec, *more):
            clash = spec and "@match_a" in spec and "@match_c" in spec
            return CompiledModel(None, "they clash", 0.0) if clash else super().build(spec, *more)

    result = validate("abc", {}, Clashing)
    assert (ruled(result), rejected(result)) == ("ab", {"c": "they clash"})


def test_a_model_that_gets_slower_gets_no_spec_but_its_repairs():
    slow = {"a": Recorded([500.0])}
    result = validate("ab", slow)
    assert (result.spec, result.model.verdict, rejected(result).keys()) == (None, "slower", {"a", "b"})
    result = validate("ab", slow, repaired="b")
    assert ruled(result) == "b" and REPAIR.text in result.spec and NEW.text not in result.spec


def test_a_model_that_does_not_compile_untuned_gets_its_rules_only_if_the_user_allows_it(tmp_path):
    class Unfinished(ReplayCompiler):
        def build(self, spec, expected, finish, *_):
            return CompiledModel(None, "the model does not compile" if finish else None, 0.0)

    with pytest.raises(SpecmgrError, match="does not compile"):
        replay_run(tmp_path, [toy_task()], compiler=Unfinished)
    assert not (tmp_path / "spec.mlir").exists()
    result = replay_run(tmp_path, [toy_task()], compiler=Unfinished, allow=["unchecked"])
    assert result.model.unchecked == "even untuned, the model does not compile"
    assert result.model.unchecked in Path(result.spec).read_text()
    with pytest.raises(SpecmgrError, match=r"m\.vmfb was not written"):
        replay_run(tmp_path, [toy_task()], compiler=Unfinished, allow=["unchecked"], vmfb=tmp_path / "m.vmfb")


def test_a_fault_that_no_winner_causes_is_an_error(tmp_path):
    class Broken(ReplayCompiler):
        def build(self, spec, *more):
            is_tuned = spec and "// date:" in spec
            return CompiledModel(None, "it breaks", 0.0) if is_tuned else super().build(spec, *more)

    tasks = [toy_task(toy_dispatch("a")), toy_task(toy_dispatch("b")).with_baseline(REPAIR, "it is wrong")]
    with pytest.raises(SpecmgrError, match=r"no spec was written.*it breaks"):
        replay_run(tmp_path, tasks, compiler=Broken)
    assert not (tmp_path / "spec.mlir").exists()


def test_outputs_that_are_not_finite_get_a_warning_only_where_there_is_a_rule(tmp_path, monkeypatch):
    def recording(dispatch, config):
        if dispatch.name == "gains":
            return toy_recording(dispatch, config)
        return Recorded([100 if config == DEFAULT else 50])

    def race(self, dispatch, *arguments, true_race=ReplayRunner.race):
        """The search's gain for `ties` does not hold up."""
        entries = true_race(self, dispatch, *arguments).entries
        return Race(entries if dispatch.name == "gains" else entries[:1] * len(entries), finite=False)

    monkeypatch.setattr(ReplayRunner, "race", race)
    result = replay_run(tmp_path, [toy_task(toy_dispatch(name)) for name in ("gains", "ties")], recording)
    assert [dispatch.outcome for dispatch in result.dispatches] == ["improved", "kept_default"]
    assert re.findall(r"outputs of (\w+) are not finite", " ".join(result.warnings)) == ["gains"]


def test_the_warning_names_the_member_whose_outputs_are_not_finite(tmp_path, monkeypatch):
    def race(self, dispatch, *arguments, true_race=ReplayRunner.race):
        return Race(true_race(self, dispatch, *arguments).entries, finite=dispatch.name == "first")

    monkeypatch.setattr(ReplayRunner, "race", race)
    result = replay_run(tmp_path, [toy_task(toy_dispatch("first"), toy_dispatch("second"))])
    assert re.findall(r"outputs of (\w+) are not finite", " ".join(result.warnings)) == ["second"]


def test_a_repair_that_was_checked_on_such_outputs_gets_the_warning_too():
    task = toy_task(dispatch := toy_dispatch("broken")).with_baseline(REPAIR, "it is wrong")
    race = Confirmation(task, ContestantTimes(DEFAULT, not_finite=frozenset([dispatch.id])))
    with replay_context([dispatch], toy_recording, ReplayCompiler) as context:
        result = validated(context, [race])
    assert ruled(result) == "broken" and "outputs of broken are not finite" in " ".join(result.warnings)
