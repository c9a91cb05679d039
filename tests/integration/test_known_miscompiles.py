"""No command delivers a dispatch that IREE is known to miscompile, or loses its repair."""

import pytest

from specmgr.api import check, materialize, upgrade
from specmgr.generators.base import TunedRule
from specmgr.generators.rules import emit_spec
from specmgr.specs.spec import RuleNote
from specmgr.tuning.baseline import known_repair

from support.models import elementwise, matmul, tasks, write
from support.spec_kit import compiler
from support.special_models import pointwise_convolution

pytestmark = pytest.mark.slow

WRONG = {
    "transposed": pointwise_convolution(),
    "strided": pointwise_convolution(2, channels=512),
    "in another function": matmul(name="first") + pointwise_convolution().replace("@main", "@second"),
    "dynamic": pointwise_convolution().replace("[2,", "[?,"),
}


def spec_of(text, target="sm_80", config=lambda task: task.space.config(task.space.tilings[0]), repair=False):
    task = tasks(text, target)[-1]
    rule = TunedRule(task.representative, task.matcher, config(task), RuleNote("main", repair))
    return emit_spec([rule], {"target": target})


def errors(result):
    return [found.code for found in result.findings if found.severity == "error"]


@pytest.mark.parametrize("name", WRONG)
def test_it_is_an_error_in_check_and_materialize_repairs_it(name, tmp_path):
    model, other = write(tmp_path, WRONG[name]), write(tmp_path, spec_of(elementwise()), "other.mlir")
    assert errors(check([other], model=model)) == ["miscompile"]
    result = materialize(model, [other], target="sm_80", emit="embedded")
    assert [found.code for found in result.findings] == ["added-repair"]
    assert errors(check([other], model=write(tmp_path, result.output.decode(), "embedded.mlir"))) == []
    module = materialize(model, [other], target="sm_80", emit="vmfb")
    assert [choice.chosen_by for choice in module.choices].count("rule") == 1


@pytest.mark.parametrize("name", ["transposed", "strided"])
def test_the_repair_that_tune_writes_is_enough(name, tmp_path):
    text = spec_of(WRONG[name], config=lambda task: known_repair(task, compiler("sm_80")[1]), repair=True)
    model, repair = write(tmp_path, WRONG[name]), write(tmp_path, text, "repair.mlir")
    assert check([repair], model=model).findings == ()
    assert materialize(model, [repair], target="sm_80").findings == ()


def test_a_rule_whose_own_config_is_wrong_is_named_and_nothing_is_written(tmp_path, cli):
    write(tmp_path, WRONG["transposed"])
    write(tmp_path, spec_of(WRONG["transposed"], config=lambda task: task.representative.default), "s.mlir")
    assert "WRONG RESULTS" in cli("check", "s.mlir", "--model", "model.mlir", status=1).stderr
    done = cli("materialize", "model.mlir", "--spec", "s.mlir", "--target", "sm_80", "-o", "out", status=1)
    assert "with the config of @match_main" in done.stderr and not (tmp_path / "out").exists()


def test_a_repair_that_matches_nothing_is_an_error_where_such_an_op_keeps_iree_s_config(tmp_path):
    repair = write(tmp_path, spec_of(matmul(), "gfx942", repair=True), "repair.mlir")
    texts = {"same": matmul(), "resized": matmul(256), "other": elementwise()}
    same, resized, other = (write(tmp_path, text, f"{name}.mlir") for name, text in texts.items())
    assert errors(check([repair], models=[other, resized])) == ["no-match"]
    assert errors(check([repair], model=other)) == errors(check([repair], models=[resized, same])) == []


def test_upgrade_does_not_leave_out_a_repair_that_it_cannot_save(tmp_path, cli):
    rules = []
    for text, repair in ((matmul(name="first"), True), (matmul(256), False)):
        [task] = tasks(text)
        config = task.space.config(next(tiling for tiling in task.space.tilings if "mma_kind" in tiling))
        rules.append(TunedRule(task.representative, task.matcher, config, RuleNote("main", repair)))
    path = write(tmp_path, emit_spec(rules).replace("#iree_gpu.pipeline<", "#iree_gpu.gone<", 1), "old.mlir")
    assert upgrade([path], drop_dead=True).text is None
    assert "without @match_first" in cli("upgrade", path, "--drop-dead", status=1).stderr
