PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Only `make test-all` needs these. iree-turbine is for the tests that compare `--commands` with its BOO.
TORCH := torch==2.13.0 iree-turbine==3.9.0
OLDEST_IREE := 3.13.0
OLDEST_TRITON := 3.6.0
OLDEST := .venv-oldest
# The slow tests among these run on the oldest IREE, after the quick ones.
# They compile each kind of dispatch, run each command, and record the runtime's launches.
OLDEST_TESTS := tests/slow/test_compile_matrix.py tests/slow/test_lit.py tests/slow/test_triton_code.py \
  tests/slow/test_cuda_replay.py \
  $(patsubst %,tests/integration/test_%.py,check released_builds rewrites runs spaces specialized) \
  tests/integration/test_upgrade.py::test_an_attention_rule_takes_effect_only_once_its_meaning_is_mended \
  tests/integration/test_upgrade.py::test_dropping_the_only_rule_of_one_entry_point_keeps_the_others \
  tests/integration/test_upgrade.py::test_named_matmuls_match_again \
  tests/integration/test_upgrade.py::test_a_rule_is_proved_for_the_target_given \
  tests/integration/test_upgrade.py::test_a_config_behind_an_alias_is_mended \
  tests/integration/test_upgrade.py::test_bytecode_is_upgraded_as_text \
  tests/integration/test_origins.py::test_the_summary_names_weights_and_only_counts_the_dispatches_of_load_time \
  tests/integration/test_library.py::test_each_chip_gets_only_its_own_rules_from_one_library \
  tests/integration/test_printed_commands.py::test_a_rule_for_a_gpu_leaves_alone_the_ops_that_iree_evaluates_as_constants \
  tests/integration/test_onnx_models.py::test_a_file_is_imported_again_only_when_it_or_its_data_or_the_archive_changes \
  tests/integration/test_export.py::test_the_best_winner_that_still_holds_is_exported_and_the_rest_is_named \
  tests/integration/test_materialize.py::test_a_spec_that_breaks_the_build_points_to_check \
  tests/integration/test_split_specs.py::test_linked_split_specs_split_each_op_by_the_first_rule_that_matches \
  tests/integration/test_link.py::test_the_command_never_spoils_a_file \
  tests/slow/test_tune.py::test_a_model_gets_a_spec_that_stock_iree_applies \
  tests/slow/test_pipeline.py::test_the_compiler_takes_every_option_of_the_table \
  tests/slow/test_pipeline.py::test_a_linear_layer_on_images_becomes_one_matmul_and_every_command_takes_the_result \
  tests/slow/test_compare.py::test_the_cpu_times_a_whole_model_and_notices_a_spec_that_does_nothing \
  tests/integration/test_onnx_models.py::test_an_imported_model_computes_what_onnx_runtime_does \
  tests/slow/test_torch_models.py::test_a_pt2_computes_what_pytorch_does_and_brings_its_examples \
  tests/slow/test_untested_releases.py::test_the_installed_release_passes_every_step

.PHONY: demo bytecode test test-all test-oldest lint

demo: $(VENV)/installed
	$(BIN)/specmgr tune examples/mlp.mlir --pipeline --budget 45s

# Tests start many processes, each of which would compile the package again if Python may not cache bytecode.
bytecode: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q specmgr

test: bytecode
	$(BIN)/pytest -n auto --dist worksteal -m "not slow and not hardware and not rocm"

test-all: bytecode $(VENV)/installed-torch
	$(BIN)/pytest -n auto --dist worksteal

test-oldest: bytecode $(VENV)/installed-torch $(OLDEST)/installed
	$(OLDEST)/bin/python tests/support/require_iree.py $(OLDEST_IREE)
	$(OLDEST)/bin/python -m pytest -n auto --dist worksteal -m "not slow and not hardware and not rocm"
	$(OLDEST)/bin/python -m pytest -n auto --dist worksteal -m slow $(OLDEST_TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict specmgr
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[triton]'
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed

$(VENV)/installed-torch: $(VENV)/installed-dev Makefile
	$(BIN)/python -m pip install --quiet --editable '.[dev,torch]' $(TORCH)
	touch $@

# This holds the oldest IREE and Triton, and the commands that the tests look for beside their Python. All other packages
# come from $(VENV), which the .pth file puts later on the path.
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(OLDEST)/installed: $(VENV)/installed-dev Makefile
	$(BIN)/python -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-deps --editable . lit filecheck \
	  iree-base-compiler==$(OLDEST_IREE) iree-base-runtime==$(OLDEST_IREE) triton==$(OLDEST_TRITON)
	$(BIN)/python $(SITE) > "$$($(OLDEST)/bin/python $(SITE))/development.pth"
	touch $@
