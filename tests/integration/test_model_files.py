import codecs
import subprocess
import sys
from importlib import metadata

import pytest

from specmgr.core.files import Source
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import bytecode
from specmgr.model.extract import Selection, lower_model
from specmgr.model.open import open_model

from support.models import matmul, read, write
from support.spec_kit import compiler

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
        worker.call(lower_model, open_model(model), chip, Selection(), tmp_path / "lowered").dispatches
        for model in (write(tmp_path, TEXT), path)
    )
    assert [(d.name, d.fingerprint) for d in saved] == [(d.name, d.fingerprint) for d in plain]


def test_inline_weights_do_not_go_to_the_workers(tmp_path):
    weights = "01" * 4 * 512 * 512
    text = matmul(64, 512, 512, "f32").replace(
        ", %b: tensor<512x512xf32>) -> tensor<64x512xf32> {",
        ") -> tensor<64x512xf32> {\n%b = arith.constant dense_resource<w> : tensor<512x512xf32>",
    )
    text += f'{{-# dialect_resources: {{builtin: {{w: "0x04000000{weights[:-2]}02"}}}} #-}}'
    worker, chip = compiler()
    lowering = worker.call(
        lower_model, open_model(write(tmp_path, text)), chip, Selection(), tmp_path / "lowered"
    )
    assert lowering.path.stat().st_size > 1 << 20 and len(lowering.dispatches[0].module) < 10_000


def test_bytecode_with_an_aligned_resource_is_read_wherever_python_puts_it():
    text = """
func.func @main() -> tensor<4xi8> {
  %w = arith.constant dense_resource<w> : tensor<4xi8>
  return %w : tensor<4xi8>
}
{-# dialect_resources: {builtin: {w: "0x4000000001020304"}} #-}"""
    own = Compiler()
    code = bytecode(own.parse(text))
    copies = [bytes(bytearray(code)) for _ in range(32)]
    assert all("01020304" in str(own.parse(Source("m.mlirbc", copy))) for copy in copies)


@pytest.mark.parametrize(
    ("kind", "suggested"),
    [
        ("tensor<1xi64>", "1xi64"),
        ("tensor<2x?xf16>", "2x1xf16"),
        ("!torch.vtensor<[2,3],si64>", "2x3xi64"),
        ("!torch.vtensor<[],i1>", "i1"),
    ],
)
def test_an_unused_argument_keeps_its_type(kind, suggested):
    used = "!torch.vtensor<[?,64],f32>" if "torch" in kind else "tensor<?x64xf32>"
    body = f"torch.aten.neg %x : {used} -> {used}" if "torch" in kind else f"arith.negf %x : {used}"
    text = f"func.func @main(%unused: {kind}, %x: {used}) -> {used} {{\n%y = {body}\nreturn %y : {used}\n}}"
    lowering = read(text, assume_sizes=True)
    assert f"`--input {suggested} --input Nx64xf32`" in lowering.warnings[0]
    assert lowering.requests[0][0].inputs[0].element == suggested.rpartition("x")[2]


def test_help_loads_nothing_heavy():
    probe = "import sys, specmgr.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "typer" in loaded and not {"iree", "numpy", "sklearn", "rich.console"} & set(loaded)


def test_the_version_names_iree_s_too(cli):
    assert f"IREE {metadata.version('iree-base-compiler')}" in cli("--version").stdout
