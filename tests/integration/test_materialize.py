import pytest

from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import Source
from specmgr.generators.rules import emit_spec
from specmgr.iree.ir.mlir import bytecode
from specmgr.materialize import materialize
from specmgr.model.open import dispatch_sources
from specmgr.specs.apply import configure

from support import models
from support.spec_kit import CASES, MODEL, case, compiler, rule, sources, spec, tiles_in


def _configure(compiler, model, specs):
    module = dispatch_sources(compiler, model)
    choices = configure(compiler, module, specs)
    assert "specmgr" not in module.get_asm()
    return {c.dispatch.partition("_dispatch")[0]: (c.chosen_by, c.spec, c.line) for c in choices}, tiles_in(
        module
    )


def _configured_model(compiler):
    module = dispatch_sources(compiler, Source(str(MODEL)))
    configure(compiler, module, [case("helper_b")])
    return module


def _configure_again(compiler):
    module = _configured_model(compiler)
    return {choice.chosen_by for choice in configure(compiler, module, [case("helper_a")])}, tiles_in(module)


def _embedding(compiler, source):
    module = compiler.parse(Source(str(MODEL)))
    compiler.embed_spec(module, compiler.parse(source))
    return Source("embedded.mlirbc", bytecode(module))


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_each_dispatch_says_who_chose(target):
    specs = [case("helper_a"), case("overrides_user"), case("legacy_entry")]
    choices, tiles = compiler(target)[0].call(_configure, Source(str(MODEL)), specs)
    assert choices == {
        "rows_512": ("rule", "helper_a.mlir", 5),
        "rows_1024": ("rule", "legacy_entry.mlir", 15),
        "rows_512_transposed": ("heuristics", None, 25),
        "rows_2048_user_config": ("user", None, 35),
    }
    assert tiles == {"rows_512": 32, "rows_1024": 128, "rows_2048_user_config": 256}


def test_a_rule_is_credited_only_with_the_configs_that_it_set():
    by_hand = [spec(rule("match", rows, 64), form="arbitrary") for rows in (1024, 96)]
    specs = sources(*by_hand, case("misspelt_annotation"))
    choices, _ = compiler()[0].call(_configure, Source(str(MODEL)), specs)
    assert choices["rows_1024"][:2] == ("rule", "spec0.mlir")
    assert choices["rows_512"][:2] == ("heuristics", "misspelt_annotation.mlir")
    assert choices["rows_512_transposed"][:2] == ("heuristics", None)


def test_a_configured_dispatch_counts_as_the_users():
    choosers, tiles = compiler()[0].call(_configure_again)
    assert choosers == {"user"} and "rows_512" not in tiles


def test_a_spec_that_the_model_embeds_comes_after_the_others():
    worker, _ = compiler()
    model = worker.call(_embedding, spec(rule("a", 512, 128), rule("b", 1024, 128)))
    _, tiles = worker.call(_configure, model, [case("helper_a")])
    assert (tiles["rows_512"], tiles["rows_1024"]) == (32, 128)


@pytest.mark.slow
def test_the_spec_changes_the_vmfb(cli, tmp_path):
    for name in ("helper_a", "dead_rule"):
        done = cli(
            "materialize",
            MODEL,
            "--spec",
            CASES / f"{name}.mlir",
            "--target",
            "GFX942",
            "--emit",
            "vmfb",
            "-o",
            name,
        )
        assert done.stderr.count("remark:") == 4
    assert "specmgr upgrade" in done.stderr
    tuned, untuned = (tmp_path / "helper_a").read_bytes(), (tmp_path / "dead_rule").read_bytes()
    assert b"rocm-hsaco-fb" in tuned and tuned != untuned


@pytest.mark.slow
def test_a_spec_that_breaks_the_build_points_to_check():
    with pytest.raises(SpecmgrError, match="specmgr check --model"):
        materialize(MODEL, [CASES / "helper_a.mlir"], target="sm_80", emit="vmfb")


def test_a_flag_that_would_replace_the_specs_is_refused():
    with pytest.raises(InputError, match="would replace the other specs"):
        materialize(MODEL, [CASES / "helper_a.mlir"], compiler_flags=["--iree-codegen-tuning-spec-path=x"])


@pytest.mark.slow
@pytest.mark.parametrize("header", [{"target": "cpu"}, {}])
def test_a_spec_for_another_back_end_is_refused_as_that(header, tmp_path):
    [task] = models.tasks(models.matmul(), "cpu")
    path = models.write(
        tmp_path, emit_spec([task.rule(task.space.config(task.space.tilings[0]))], header), "s.mlir"
    )
    with pytest.raises(InputError, match=r"s\.mlir: this spec is for cpu, but the target is mi300x"):
        materialize(models.write(tmp_path, models.matmul()), [path], target="mi300x")


def test_with_no_spec_it_shows_the_compiler_s_own_configs(cli):
    done = cli("materialize", MODEL, "--target", "gfx942")
    assert "lowering_config" in done.stdout and "chosen by the compiler's heuristics" in done.stderr
    assert "warning" not in done.stderr
