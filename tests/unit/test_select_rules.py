"""Which winners, repairs and existing rules go into the spec."""

import contextlib
import re

import pytest

from specmgr.core.records import DEFAULT, Trial
from specmgr.generators.rules import Candidate, ExistingRule
from specmgr.tuning.confirm import Confirmation, ContestantTimes
from specmgr.tuning.rules import RuleSelection

from support.toys import replay_context, toy_config, toy_dispatch, toy_task

NEW, OLD, REPAIR = toy_config(32), toy_config(8), toy_config(4)
WRONG_TRIAL = Trial("a", OLD, "wrong_result")


def timings(task, config, time_us):
    if isinstance(time_us, Trial):
        return ContestantTimes(config, failure=time_us)
    return time_us and ContestantTimes(config, {member.id: time_us for member in task.members}, [time_us] * 9)


def raced(task, new_us=None, old_us=None):
    return Confirmation(
        task, timings(task, DEFAULT, 100), timings(task, OLD, old_us), timings(task, NEW, new_us)
    )


@contextlib.contextmanager
def selecting(confirmations, rules=(), repaired=(), is_repair=False):
    """`rules` names the existing rule of each dispatch that has one."""
    members = [member for found in confirmations for member in found.task.members]
    existing = {
        member.id: ExistingRule(
            ("old.mlir", dict(rules)[member.id]), Candidate(member, OLD, "spec"), is_repair
        )
        for member in members
        if member.id in dict(rules)
    }
    with replay_context(members) as context:
        yield RuleSelection(context, context.own, confirmations, (), existing, repaired)


def configs(selection, winners):
    return {dispatch.name: config for dispatch, config in selection.expected(winners)}


def test_a_winner_gets_a_rule_with_its_times_and_the_others_keep_their_default():
    won = raced(toy_task(toy_dispatch("a", calls=2), toy_dispatch("b")), new_us=40)
    with selecting([won, raced(toy_task(toy_dispatch("c")))]) as selection:
        assert configs(selection, selection.winners) == {"a": NEW, "b": NEW, "c": DEFAULT}
        assert "// a and 1 more: 100.0 us -> 40.0 us, 3 calls\n" in selection.spec(selection.winners)
        assert selection.spec([]) is None


@pytest.mark.parametrize(
    ("name", "new_us", "old_us", "fate"),
    [
        ("theirs", None, 50, None),
        ("theirs", None, 100, None),
        ("theirs", 20, 50, None),  # Another model may need it.
        ("match_a", 20, 50, "replaced"),
        ("theirs", None, 150, "is left out: the default now beats it"),
        ("theirs", 20, 150, "is replaced: the default now beats it"),
        ("theirs", 20, WRONG_TRIAL, "is replaced: it gave wrong results"),
        ("theirs", None, WRONG_TRIAL, "is left out: it gave wrong results"),
    ],
)
def test_an_existing_rule_goes_only_if_it_fails_or_is_of_no_more_use(name, new_us, old_us, fate):
    with selecting([raced(toy_task(), new_us, old_us)], {"a": name}) as selection:
        reasons = list(selection.left_out(selection.winners).values())
    assert reasons == {None: [], "replaced": [None]}.get(fate, [f"the rule @{name} of old.mlir {fate}"])


def test_a_rule_that_is_named_after_its_dispatch_goes_by_the_short_name():
    with selecting([raced(toy_task(), old_us=150)], {"a": "match_jit_async_dispatch_7_matmul"}) as selection:
        [reason] = selection.left_out([]).values()
    assert reason.startswith("the rule for 7_matmul in old.mlir is left out")


def test_a_rule_that_is_slower_on_one_dispatch_stays_for_another():
    races = [raced(toy_task(toy_dispatch(name)), old_us=old_us) for name, old_us in (("a", 150), ("b", 50))]
    with selecting(races, {"a": "broad", "b": "broad"}) as selection:
        assert not selection.left_out([]) and configs(selection, []) == {"a": OLD, "b": OLD}


def test_an_old_repair_is_blamed_only_once_this_run_has_a_right_default():
    task = toy_task().with_baseline(REPAIR, "it is wrong")
    for repaired, kept in (((), True), ([task], False)):
        with selecting(
            [raced(task, old_us=WRONG_TRIAL)], {"a": "old"}, repaired, is_repair=True
        ) as selection:
            assert configs(selection, []) == {"a": OLD if kept else REPAIR}


def test_a_repaired_task_has_a_marked_rule_with_its_winner_or_without():
    task = toy_task().with_baseline(REPAIR, "it is wrong")
    with selecting([raced(task, new_us=40)], repaired=[task]) as selection:
        for winners, config in ((selection.winners, NEW), ([], REPAIR)):
            spec = selection.spec(winners)
            assert spec.count('{"repair": true}') == 1 and config.text in spec
            assert configs(selection, winners) == {"a": config}


def test_dispatches_whose_names_make_one_symbol_get_rules_of_their_own():
    races = [raced(toy_task(toy_dispatch(name)), new_us=40) for name in ("a.b", "a_b", "a_b_1", "é", "ü")]
    with selecting(races) as selection:
        symbols = re.findall(r"named_sequence @(match\w+)", selection.spec(selection.winners))
    assert len(set(symbols)) == len(symbols) == 5
