"""What users really pass."""

import codecs
import json
import subprocess
import sys

import pytest
from models import matmul, write
from spec_kit import CASES, compiler

from specmgr.api import InputError, Options, tune
from specmgr.cli.run_options import seconds
from specmgr.compiler import Compiler, bytecode
from specmgr.dispatch import Selection, read_program
from specmgr.model import open_model

TEXT = matmul()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.rstrip().encode(),
        f"// Größe 大小\n{TEXT}".encode(),
        b"// Gr\xf6\xdfe\n" + TEXT.encode(),
        "bytecode",
    ],
    ids=["crlf", "bom", "no-newline", "utf-8", "latin-1", "bytecode"],
)
def test_a_model_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "a $b @é.mlir").write_bytes(
        bytecode(Compiler().parse(TEXT)) if content == "bytecode" else content
    )
    worker, chip = compiler()
    plain, saved = (
        worker.call(read_program, open_model(model), chip, Selection(), tmp_path / "lowered").dispatches
        for model in (write(tmp_path, TEXT), path)
    )
    assert [(d.name, d.fingerprint) for d in saved] == [(d.name, d.fingerprint) for d in plain]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("90s", 90), ("5m", 300), ("1h30m", 5400), ("1.5H", 5400), ("1m 30s", 90), ("250ms", 0.25)],
)
def test_durations(text, expected):
    assert seconds("--budget", text) == expected


@pytest.mark.parametrize("text", ["", "soon", "-5", "5d", "1h30", "nan", "m"])
def test_what_is_no_duration(text):
    with pytest.raises(InputError, match="like 90, 90s, 5m or 1h30m"):
        seconds("--budget", text)


@pytest.mark.parametrize(
    ("name", "content", "arguments", "message"),
    [
        ("absent.mlir", None, [], "cannot read absent.mlir: No such file"),
        ("model.mlir", b"", [], "is empty"),
        ("model.mlir", b"// nothing\n", [], "not a model"),
        ("model.onnx", b"\x08\x07\x12", [], "iree-import-onnx"),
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
            "--function: main, other",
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


def test_inline_weights_do_not_go_to_the_workers(tmp_path):
    weights = "01" * 4 * 512 * 512
    text = matmul(64, 512, 512, "f32").replace(
        ", %b: tensor<512x512xf32>) -> tensor<64x512xf32> {",
        ") -> tensor<64x512xf32> {\n%b = arith.constant dense_resource<w> : tensor<512x512xf32>",
    )
    text += f'{{-# dialect_resources: {{builtin: {{w: "0x04000000{weights[:-2]}02"}}}} #-}}'
    worker, chip = compiler()
    program = worker.call(
        read_program, open_model(write(tmp_path, text)), chip, Selection(), tmp_path / "lowered"
    )
    assert program.lowered.stat().st_size > 1 << 20 and len(program.dispatches[0].module) < 10_000


def test_help_loads_nothing_heavy():
    probe = "import sys, specmgr.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "typer" in loaded and not {"iree", "numpy", "sklearn", "rich.console"} & set(loaded)


def test_the_version_names_iree_s_too(cli):
    assert "IREE 3.14" in cli("--version").stdout


def test_every_public_model_gives_a_result_or_a_short_error(shared):
    outcomes = {}
    for model in sorted((shared / "models/public").glob("*.mlir")):
        try:
            outcomes[model.stem] = len(tune(model, Options(target="gfx942", dry_run=True)).dispatches)
        except InputError as error:
            assert len(str(error)) < 600 and "\n\n" not in str(error)
    assert len(outcomes) >= 11 and all(outcomes.values()), json.dumps(outcomes)


def test_another_iree_is_refused_by_name(tmp_path):
    script = "import iree.compiler.version as v; v.VERSION = '3.11.0'; from specmgr.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "link", "spec.mlir"], capture_output=True, text=True)
    assert done.returncode == 2 and "needs IREE 3.14, but 3.11.0 is installed" in done.stderr
