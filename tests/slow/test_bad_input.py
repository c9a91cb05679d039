"""What users really pass."""

import json

import pytest

from specmgr.api import InputError, Options, tune

from support.models import matmul
from support.spec_kit import CASES

TEXT = matmul()


@pytest.mark.parametrize(
    ("name", "content", "arguments", "message"),
    [
        ("absent.mlir", None, [], "cannot read absent.mlir: No such file"),
        ("model.mlir", b"", [], "is empty"),
        ("model.mlir", b"// nothing\n", [], "not a model"),
        ("model.onnx", b"\x08\x07\x12", [], "model.onnx: it is not an ONNX model"),
        ("model.vmfb", b"PK\x03\x04", [], "give the MLIR"),
        ("model.mlir", (CASES / "helper_a.mlir").read_bytes(), [], "is a tuning spec, not a model"),
        ("model.mlir", TEXT.encode(), ["--spec", "model.mlir"], "is a model, not a tuning spec"),
        ("model.mlir", TEXT.replace("matmul", "matmul_transpose_b").encode(), [], "export it again"),
        ("model.mlir", TEXT.encode(), ["--target", "gfx924"], "did you mean 'gfx942'"),
        ("model.mlir", TEXT.encode(), ["--target", "gfx942"], "libamdhip64.so was not found"),
        ("model.mlir", TEXT.encode(), ["--target", "sm_80"], "--compile-only"),
        ("model.mlir", TEXT.encode(), ["--input", "2x2xf16"], "argument 0 of @main is 128x128xf16"),
        (
            "model.mlir",
            (TEXT + matmul(name="other")).encode(),
            ["--input", "2x2xf16"],
            "--call: main, other",
        ),
        ("model.mlir", matmul(2**20, 2**20, 16).encode(), [], "needs 8192.1 GiB"),
        ("model.mlir", TEXT.encode(), ["-o", "model.mlir"], "is also an input"),
        ("model.mlir", TEXT.encode(), ["-o", "nowhere/spec.mlir"], "there is no folder"),
        ("model.mlir", TEXT.encode(), ["--only", "conv*"], "matches no dispatch"),
        ("model.mlir", TEXT.encode(), ["--timer", "rocprof"], "is for AMD GPUs"),
        ("model.mlir", TEXT.encode(), ["--devices", "3"], "there is no device 3"),
        ("model.mlir", TEXT.encode(), ["--parameters", "model=absent.irpa"], "there is no file"),
        ("model.mlir", TEXT.encode(), ["--parameters", "model=model.mlir"], "cannot read the parameters"),
        ("model.mlir", TEXT.encode(), ["--", "--iree-opt-levl=O3"], "Did you mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_exits_2_with_its_cause(cli, tmp_path, monkeypatch, name, content, arguments, message):
    for variable in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, "-1")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    done = cli("tune", name, "-j1", *arguments, status=2)
    assert message in done.stderr and not done.stdout


def test_different_products_or_another_chip_are_refused(hip, run_tune):
    hip.set(devices="gfx942,MI300X Double,1;gfx942,MI308X Double,1")
    with pytest.raises(InputError, match=r"0 \(MI300X Double\), 1 \(MI308X Double\) are different products"):
        run_tune(TEXT, devices="all")
    with pytest.raises(InputError, match="code for gfx1100 does not run on this MI300X Double"):
        run_tune(TEXT, "gfx1100")


def test_every_public_model_gives_a_result_or_a_short_error(shared):
    outcomes = {}
    for model in sorted((shared / "models/public").glob("*.mlir")):
        try:
            outcomes[model.stem] = len(tune(model, Options(target="gfx942", dry_run=True)).dispatches)
        except InputError as error:
            assert len(str(error)) < 600 and "\n\n" not in str(error)
    assert len(outcomes) >= 11 and all(outcomes.values()), json.dumps(outcomes)
