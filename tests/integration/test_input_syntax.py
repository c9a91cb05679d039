"""`--input` is read as `iree-run-module` reads it. That tool is the oracle: its module returns its arguments."""

import subprocess

import numpy as np

from specmgr.core.calls import Argument
from specmgr.model.inputs import bind_inputs, read_inputs

from support.models import write
from support.paths import TOOLS

TENSORS = [
    *("2x2xi32=010", "2xi32=0x10 -0x10", "2x2xi8=200", "2xsi8=-128,127", "2xui16=65535 7", "010xi8=1"),
    *("2xi64=-1 0x7fffffffffffffff", "2xi1=01 00", "2x2xi4=12 34", "2x2xi4=f0", "2x2xf32=[[1 2][3 4]]"),
    *('"2xf32=0x10 1e3"', "3xf16=0.1 -inf 1e9", "2xbf16=1.5 3.14", "2xf8E4M3FN=0.3 2", "f64=2.5"),
    *("2xcf32=0000803f", "2xcf64=0000803f00000040", "2xi16=@raw.bin", "3xi8=+raw.bin", "1xi8=@raw.bin"),
    *("@a.npy", "+a.npy", "@a.npy", "*a.npy"),
]
SCALARS = {"0x10": "i32", "010": "i64", "-7": "i32", "2.5": "f32", "(null)": "i32"}


def run_identity(folder, types, texts, *flags):
    values, listed = [f"%{index}" for index in range(len(types))], ", ".join(types)
    arguments = ", ".join(f"%a{value[1:]}: {kind}" for value, kind in zip(values, types, strict=True))
    returned = ", ".join(values).replace("%", "%a")
    text = f"util.func public @f({arguments}) -> ({listed}) {{ util.return {returned} : {listed} }}"
    target = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
    subprocess.run(["iree-compile", write(folder, text), *target, "-o", "f.vmfb"], env=TOOLS, check=True)
    command = ["iree-run-module", "--module=f.vmfb", "--function=f", *(f"--input={t}" for t in texts), *flags]
    return subprocess.run(command, env=TOOLS, check=True, capture_output=True, text=True).stdout


def test_tensors_get_the_bytes_that_iree_gives_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw.bin").write_bytes(bytes(range(1, 9)))
    with (tmp_path / "a.npy").open("wb") as file:
        for array in (
            np.arange(6, dtype="f4").reshape(2, 3),
            np.array([True, False]),
            np.arange(3, dtype="u1"),
        ):
            np.save(file, array)
    given = read_inputs(TENSORS)
    assert len(given) == len(TENSORS) + 1
    outputs = [f"--output=@{index}.bin" for index in range(len(given))]
    run_identity(tmp_path, ["!hal.buffer_view"] * len(given), TENSORS, *outputs)
    theirs = [(one.text, (tmp_path / f"{index}.bin").read_bytes()) for index, one in enumerate(given)]
    assert [(one.text, one.value.data.tobytes()) for one in given] == theirs


def test_scalars_get_the_values_that_iree_gives_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_identity(tmp_path, list(SCALARS.values()), SCALARS)
    theirs = [float(line.rpartition("=")[2]) for line in printed.splitlines() if line.startswith("result")]
    call = bind_inputs("f", [Argument(kind, None) for kind in SCALARS.values()], read_inputs(list(SCALARS)))
    assert [float(given.data) for given in call.inputs] == theirs == [16, 8, -7, 2.5, 0]
