"""Reading lists and logs of kernel libraries' commands."""

import itertools
import random
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import DeviceInfo
from specmgr.iree.target import Target
from specmgr.model.library_commands import read_commands
from specmgr.model.library_commands.compiling import library_flags, library_target

from support.command_kit import NHWC, aten, hipblaslt, log_of
from support.paths import ROOT

SIZES = "-n 2 -c 8 -H 9 -W 7 -k 16 -y 3 -x 3 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1"
CONV = f"convfp16 {SIZES} -m conv -g 1 -F 1 -t 1"
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {CONV}"
FUSILLI = f"conv -F 1 {SIZES} {NHWC} --spatial_dim 2"
MATMUL = "matmul -M 4 -N 8 -K 2 --a_type f16 --b_type f16 --out_type f32"
HIPBLASLT = hipblaslt(48, 32, 64, batch=12, more="--bias_vector --bias_source d", then="relu")
ROCBLAS = (
    "./rocblas-bench -f gemm_strided_batched -r f16_r --transposeA T --transposeB N -m 48 -n 32 -k 64 --alpha 1 "
    "--lda 64 --stride_a 3072 --ldb 64 --stride_b 2048 --beta 0.5 --ldc 48 --stride_c 1536 --batch_count 12"
)
ROCBLAS_EX = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 48 -n 32 -k 64 --alpha 1 --a_type bf16_r --lda 64 "
    "--b_type bf16_r --ldb 64 --beta 0 --c_type bf16_r --ldc 48 --d_type bf16_r --ldd 48 --compute_type f32_r "
    "--algo 0 --solution_index 0 --flags 0"
)
TUNABLE = "GemmTunableOp_BFloat16_TN,tn_48_32_64_ld_64_64_48,Gemm_Hipblaslt_17,0.0123"
MM = aten("mm", np.empty((32, 64)), np.empty((48, 64)).T)
HEADS = [np.empty((2, 4, 8, 16))] * 3
ATTENTION = aten("scaled_dot_product_attention", *HEADS, None, 0.0, True, None, False)


def problem(line):
    [found] = log_of(line).problems
    return found


def repeats(log):
    return [(first.line, first.repeats) for first in log.problems.values()]


@pytest.mark.parametrize(
    "line",
    [
        LOGGED,
        f"[rank3]: 2026-01-05 12:00:01 worker #2 {LOGGED} -S 107",
        f"1767614401 {LOGGED}",
        f"epoch 1:  10%|##   | 1/10\r\x1b[32m{LOGGED}\x1b[0m",
        f"MIOPEN_FIND_MODE=1 /opt/rocm/bin/MIOpenDriver {CONV} -V 0 -i 5 > out.txt 2>&1",
        f'"C:\\rocm\\MIOpenDriver.exe" {CONV}',
        f"iree-boo-driver {CONV} --iter=100  # the first layer, which isn't padded much",
        f">>> {CONV}",
        f"{LOGGED} -M 1 --tuning_policy 3 --init_output_nan 1",
        f"12345 {LOGGED}",
        f"node7 12345 {LOGGED}",
        f"{LOGGED}\r 50%|### | 5/10 [00:01<00:01]",
        f"{LOGGED}Epoch 2 of 10",
        f"iree-boo-driver --backend torch --verbose {CONV} --csv=times.csv --gpu-id -1",
        CONV.replace(" ", "\t"),
        CONV.replace(" -y", " \\\r\n  -y"),
        "convfp16 --batchsize=2 -c8 --in_h 9 -W 7 -k 16 -p 1 -u 2 --in_layout 'NCHW' -# 5",
    ],
)
def test_a_command_is_found_as_logs_and_scripts_hold_it(line):
    assert problem(line) == problem(CONV)
    assert repeats(log_of(line)) == [(1, 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_repeats_become_weights(encoding, end):
    lines = [
        "# größe",
        "",
        CONV,
        f"[SKIP] {MATMUL}",
        f"// {MATMUL}",
        f"# {LOGGED}",
        LOGGED,
        f"  40 {LOGGED}",
        MATMUL,
    ]
    log = read_commands(Source("convs.txt", end.join(lines).encode(encoding)))
    assert (repeats(log), log.warnings) == ([(3, 42), (9, 1)], ())


def test_a_line_with_several_passes_has_a_function_for_each():
    log = log_of(CONV.replace("-F 1", "-F 0"), CONV.replace("-F 1", "-F 4"))
    names = [re.search(r"@(\w+)", text)[1] for text in log.functions()]
    assert (names, repeats(log)) == (["line1_fwd", "line1_bwd", "line1_wrw"], [(1, 1), (1, 1), (1, 2)])


@pytest.mark.parametrize(
    ("line", "library"),
    [
        (FUSILLI, "fusilli"),
        (f"{FUSILLI} --bias", "fusilli"),
        (f"--device 0 --iter 2 {FUSILLI}", "fusilli"),
        (f"build/bin/fusilli_benchmark_driver --dump -i 2 {FUSILLI}", "fusilli"),
        (f"MIOpenDriver {FUSILLI}", "BOO"),
        (f"{FUSILLI} -m conv -t 1", "BOO"),
        (f"{FUSILLI} -b 1", "BOO"),
        (f"conv {SIZES}", "BOO"),
    ],
)
def test_the_two_drivers_convolutions_are_told_apart(line, library):
    assert problem(line).library == library


def test_the_drivers_own_readings_are_followed():
    assert problem("convfp16 -H 8 -W 9 -y 5 -x 5 -u 2 -v 2 -z same").pads == (1, 2)
    assert problem("convfp16 -p 3 -z valid").pads == (0, 0)
    assert problem("convfp16 -p 3 -l 2 -z valid").pads == (3, 0)
    assert problem("conv -I NDHWC -! 4").image == (4, 32, 32)
    assert problem(FUSILLI.replace("--out_layout NHWC", "--out_layout NCHW")) == problem(FUSILLI)
    assert problem("gemm -k 2 -m 3 -n 4 -A 1.0 -B 0") == replace(problem("gemm"), m=2, k=3, n=4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("this is prose", "'this' is not a command"),
        (f"MIOpenDriver convfp61 {SIZES}", "'convfp61' is not a command"),
        (f"{CONV} --in_layot NHWC", "did you mean --in_layout?"),
        (f"{CONV} -n", "-n needs a value"),
        ("conv -n -c 3", "-n needs a value"),
        (f"{CONV} -n two", "-n is 'two'"),
        (f"{CONV} -u 0", "-u is '0'"),
        (f"{CONV} -p -1", "-p is '-1'"),
        (f"{CONV} -n {'9' * 5000}", "whole number"),
        (f"{CONV} -n 2000000000 -H 2000000000", "too large"),
        (f"{CONV} -g 3", "3 groups do not divide 8 input and 16 output channels"),
        (f"{CONV} -x 8", "no output"),
        (f"{CONV} -F 11", "-F is '11'"),
        (f"{CONV} -I NHWX", "-I is 'NHWX'"),
        (f"{CONV} -I NDHWC -O NHWC", "-O is 'NHWC'"),
        ("gemm -A much", "--alpha is 'much'"),
        ("conv --bf16 -n 2", "--spatial_dim is missing"),
        (f"{FUSILLI} --fp16 --bf16", "cannot go together"),
        (f"{MATMUL} --bias", "--bias_type is missing"),
        (f"{MATMUL} --b_type bf16", "only in a batch"),
        pytest.param("gemm" + " -m 1" * 1000, "has 2000 words", id="endless"),
        ("hipblaslt-bench -m 8 -n 8 -r f16_r", "-k is missing"),
        ("hipblaslt-bench -m 8 -n 8 -k 8 --alpha nan", "--alpha is 'nan'"),
        ("rocblas-bench -f gemm -m 8 -n 8 -k 8 --transA T", "did you mean --transposeA?"),
        (aten("mm", np.empty((2, 3)), np.empty((4, 5))), "2x3xbf16 cannot be multiplied by 4x5xbf16"),
        (aten("addmm", np.empty(3), np.empty((2, 3)), np.empty((3, 5)), 1, 1), "cannot be broadcast to 2x5"),
        (aten("bmm", np.empty((2, 3)), np.empty((3, 5))), "must each have 3 dimensions"),
        (ATTENTION.replace("[2, 4,", "[2, 8,", 1), "do not go together"),
    ],
)
def test_a_wrong_line_is_named_with_its_number(line, words):
    with pytest.raises(InputError, match=f"^convs.txt:3:1: error: .*{re.escape(words)}"):
        log_of(CONV, "", line)


def test_all_wrong_lines_are_named_at_once_and_cannot_steer_the_terminal():
    with pytest.raises(InputError) as error:
        log_of("conv -n \x07", CONV, *["what"] * 30)
    first, second, *_, last = str(error.value).splitlines()
    assert "\\x07" in first and second.startswith("convs.txt:3:1") and last == "and 11 more lines"


def test_a_log_s_other_lines_are_skipped_with_their_numbers():
    other = "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 -n 2"
    log = log_of("loss is 0.3", LOGGED, other, "conv layers: 3", other, f"{LOGGED} -U fp8", "convfp8 -n 2")
    assert repeats(log) == [(2, 1)]
    assert log.warnings == (
        "convs.txt: skipped lines 1, 4: there is no command",
        "convs.txt: skipped lines 3, 5: bnormfp16 is not supported",
        "convs.txt: skipped line 6: --in_cast_type fp8 is not supported",
        "convs.txt: skipped line 7: convfp8 is not supported",
    )


def test_a_log_s_damaged_lines_are_counted_and_its_whole_commands_read():
    cut = LOGGED.partition(" -y")[0]
    log = log_of(
        LOGGED + LOGGED, "", cut + LOGGED, f"{LOGGED} -g 3", f"{HIPBLASLT}{ROCBLAS_EX}", f"{cut} -F 1 -t 1"
    )
    assert repeats(log) == [(1, 3), (5, 1), (5, 1)]
    assert log.warnings == (
        "convs.txt: skipped 3 commands that cannot be read, on lines 3, 4, 6: "
        "on line 3, the command is cut short before -y",
    )


@pytest.mark.parametrize(
    ("line", "ends"),
    [
        *((line, ["", "\n"]) for line in (LOGGED, HIPBLASLT, ROCBLAS_EX, TUNABLE, f">>> {ATTENTION}")),
        (ROCBLAS, [""]),
    ],
)
def test_a_line_that_is_cut_anywhere_is_never_another_problem(line, ends):
    for length, end in itertools.product(range(len(line)), ends):
        log = read_commands(Source("convs.txt", f"{line}\n{line[:length]}{end}".encode()))
        [(_, count)] = repeats(log)
        assert count == 2 or log.warnings or not line[:length].strip(" >"), line[:length]


@pytest.mark.parametrize(
    "text",
    [
        hipblaslt().partition(" --transA")[0] + "\n",
        ROCBLAS.partition("4 --alpha")[0],
        "GemmTunableOp_Half_TN,tn_48_32_6",
    ],
)
def test_a_cut_line_needs_no_whole_one_beside_it(text):
    with pytest.raises(InputError, match="cut short"):
        read_commands(Source("gemms.txt", text.encode()))


def test_a_list_that_was_taken_from_miopen_s_log_can_be_cut_short_too():
    whole, start = CONV.encode(), CONV.partition("6 -y")[0].encode()
    with pytest.raises(InputError, match=r"convs\.txt:2:1: error: the command is cut short before -y"):
        read_commands(Source("convs.txt", whole + b"\n" + start))
    for typed in (start, whole + b"\n" + start + b"\n"):
        assert read_commands(Source("convs.txt", typed)).warnings == ()


@pytest.mark.parametrize(
    "prefix", ["MIOpen(HIP)   0.512: ", "MIOpen(HIP)1200.512 (2026-01-05T12:00:01.250Z): "]
)
def test_a_log_with_times_is_still_a_log(prefix):
    assert repeats(log_of("loss is 0.3", LOGGED.replace("MIOpen(HIP): ", prefix))) == [(2, 1)]


def test_counts_are_told_from_threads():
    threads = log_of(f"4711 {LOGGED}", f"4712 {LOGGED}")
    assert (repeats(threads), threads.warnings) == ([(1, 2)], ())
    assert repeats(log_of(f"      3 4711 {LOGGED}", f"     96 {HIPBLASLT}", f"2 {MM}")) == [
        (1, 3),
        (2, 96),
        (3, 2),
    ]
    assert repeats(log_of(f"1000000 {LOGGED}", f"      3 {LOGGED}")) == [(1, 1000003)]
    assert "if it is a count, put a space before it" in log_of(f"40 {LOGGED}").warnings[0]


def test_miopen_logs_one_group_s_channels_of_a_transposed_convolution_and_no_output_padding():
    def transposed(line):
        log = log_of(line.replace("-m conv -g 1", "-m trans -g 4"))
        return *(conv.in_channels for conv in log.problems), *(
            text.split(": ")[2][:29] for text in log.warnings
        )

    assert transposed(LOGGED) == (64, "MIOpen logs no output padding")
    assert transposed(f"{LOGGED} -Y 1") == (64,)
    assert transposed(CONV) == (16, "-k of a transposed convolutio")
    assert transposed(CONV.removesuffix(" -t 1")) == (16,)


def test_one_matmul_is_one_problem_in_every_library_s_words():
    log = log_of(
        "Validator,PT_VERSION,2.9.1",
        TUNABLE,
        '"GemmTunableOp_BFloat16_TN";"tn_48_32_64";"Default";"0,01"',
        hipblaslt(48, 32, 64),
        f"[rank0]: /opt/rocm/bin/{hipblaslt(48, 32, 64)} --any_stride --rotating 0 --iters 0 step 2 done",
        "hipblaslt-bench -m 48 -n 32 -k 64 --precision bf16_r --transA T -v",
        ROCBLAS_EX,
        MM,
        "\t".join(shlex.split(MM)),
        f"iree-boo-driver {MM} --iter 10",
        "gemmbfp16 --a_w 32 --a_h 64 --b_w 48 --transB 1",
        f"# {HIPBLASLT}",
    )
    assert (repeats(log), log.warnings) == ([(2, 10)], ())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (hipblaslt(types="f8_fnuz f8_fnuz f16 f16"), "the type f8_fnuz_r is not"),
        (hipblaslt(more="--gradient"), "--gradient is not"),
        (hipblaslt(types="i8 i8 i32 i32", beta=1), "only as a plain product"),
        (hipblaslt(k=0), "an empty tensor"),
        ("./rocblas-bench -f axpy -r f32_r -n 8 --incx 1", "rocBLAS's axpy is not"),
        ("- { rocblas_function: 'rocblas_sgemm', M: 8 }", "log with ROCBLAS_LAYER=2"),
        (
            "ScaledGemmTunableOp_Float8_e5m2_Float8_e5m2_Half_TN,tn_8_8_8_ld_8_8_8_rw_0",
            "ScaledGemmTunableOp of",
        ),
        (MM.replace("c10::BFloat16", "double"), "the type 'double' is not"),
        (ATTENTION.replace("0.0", "0.1"), "no dropout"),
    ],
)
def test_a_matmul_s_other_features_are_skipped_by_name(line, words):
    log = log_of(CONV, line)
    [warning] = log.warnings
    assert repeats(log) == [(1, 1)] and warning.startswith("convs.txt: skipped line 2: ") and words in warning


@pytest.mark.parametrize("lines", [[], ["# nothing"], ["--iter 2 sdpa -B 1"]])
def test_a_file_with_nothing_to_tune_is_refused(lines):
    with pytest.raises(InputError, match="has no convolution or matmul"):
        log_of(*lines)


def test_a_damaged_line_is_read_or_refused_but_never_crashes():
    generator, outcomes = random.Random(0), set()
    extras = ["0", "1", "-1", "3", "trans", "NHC", "-m", "-g", "-F", "-z", "same", "-", "--", "é", "\\", "-Y"]
    lines = [CONV, LOGGED, FUSILLI, MATMUL, "gemm -m 3 -F 2", HIPBLASLT, ROCBLAS, MM, ATTENTION]
    for _ in range(1000):
        words = generator.choice(lines).split()
        for _ in range(generator.randint(1, 2)):
            words[generator.randrange(len(words))] = generator.choice(extras)
        try:
            outcomes.add(bool(list(log_of(" ".join(words)).functions())))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("product", "arch", "boo", "fusilli"),
    [
        ("AMD Instinct MI300X", "gfx942", "mi300x", "mi300x"),
        ("AMD Instinct MI355X (CPX, NPS2)", "gfx950", "mi355x", "mi355x"),
        ("AMD Instinct MI300X VF", "gfx942", None, "mi300x"),
        ("AMD Radeon RX 7900 XT", "gfx1100", "rx7900xt", "rx7900xt"),
        ("AMD Radeon AI PRO R9700", "gfx1201", "r9700", "r9700"),
        ("AMD Radeon Graphics", "gfx942", None, None),
    ],
)
def test_each_library_s_target_is_the_product_where_it_knows_that(product, arch, boo, fusilli):
    found = [library_target([one], DeviceInfo(product, arch, 1 << 30, 1)) for one in ("BOO", "fusilli")]
    assert [target and target.name for target in found] == [boo, fusilli]


def test_the_docs_have_the_libraries_flags_and_a_file_that_can_be_read():
    page = (ROOT / "docs/amd.md").read_text()
    flags = [library_flags(["BOO", "fusilli"], Target.parse(name)) for name in ("gfx942", "rx9070xt", "cpu")]
    assert set(re.findall(r"`(--iree-[^`]*)`", page)) == set().union(*flags)
    assert len(flags[1]) == len(flags[0]) + 1
    example = re.search(r"```\n(# A list.*?)```", page, re.DOTALL)[1]
    assert repeats(log_of(example)) == [(2, 1), (3, 1), (4, 40), (5, 1)]
    matmuls = log_of(*re.findall(r"^(?:hipblaslt|\./rocblas|Gemm|aten::).*", page, re.MULTILINE))
    assert [(one.m, one.k, one.n, one.orders) for one in matmuls.problems] == [
        (512, 768, 1536, ((0, 1), (1, 0)))
    ] * 4
