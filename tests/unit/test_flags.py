import pytest

from specmgr.core.errors import InputError
from specmgr.iree.flags import checked_flags, codegen_flags, named_target
from specmgr.iree.target import Target, start_compiler


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ("--iree-hal-target-device=hip --iree-rocm-target=gfx942", "gfx942"),
        ("-iree-hal-target-device gpu=hip[0] -iree-hip-target mi300x", "mi300x"),
        ("--iree-rocm-target=gfx942 --iree-rocm-target=gfx950", "gfx950"),
        ("--iree-hal-target-backends=cuda --iree-cuda-target=sm_80 --iree-llvmcpu-target-cpu=host", "sm_80"),
        ("--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu", "cpu"),
        ("--iree-llvmcpu-target-cpu=znver3", "cpu"),
        ("--iree-hal-target-device=hip", None),
        ("--iree-opt-level=O3", None),
    ],
)
def test_the_flags_name_the_target_in_any_spelling(flags, target):
    assert named_target(flags.split()) == target


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--iree-hal-target-device=cuda --iree-rocm-target=gfx942", "two targets"),
        ("--iree-hal-target-device=vulkan", "asks for vulkan"),
    ],
)
def test_flags_that_name_no_one_target_of_ours_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        named_target(flags.split())


def test_a_flag_for_another_kind_of_device_is_refused_before_a_compiler_starts():
    with pytest.raises(InputError, match=r"target is cpu, but the flag --iree-hal-target-device=hip"):
        start_compiler(Target.parse("cpu"), ("--iree-hal-target-device=hip",))


def test_a_file_of_flags_is_read_like_the_flags_themselves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outer").write_text("--iree-a='b c'\n@inner\n")
    (tmp_path / "inner").write_text("--iree-rocm-target=gfx950")
    assert checked_flags(["@outer", "--d"]) == ("--iree-a=b c", "--iree-rocm-target=gfx950", "--d")
    for content, message in (
        ("@inner", "includes itself"),
        ("-iree-codegen-tuning-spec-path x", "would replace"),
    ):
        (tmp_path / "inner").write_text(content)
        with pytest.raises(InputError, match=message):
            checked_flags(["@outer"])


def test_only_flags_that_act_before_the_dispatches_exist_are_left_out_of_code_generation():
    flags = [
        "--iree-dispatch-creation-fuse-multi-use",
        "--iree-opt-level",
        "O3",
        "--iree-opt-const-eval=false",
    ]
    assert codegen_flags(flags) == [("--iree-opt-level", "O3")]
