"""The form in which each library logs a command, which tells a whole line from one that was cut short.

A command has defaults for the options that it lacks, so the start of a line would be read as another problem.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import InputError
from specmgr.model.library_commands.lines import Command, Driver

_OPTION = re.compile(r"-(?![\d.])\S*")


@dataclass(frozen=True)
class LogForm:
    """The options that a library writes, up to the last that bears on the problem."""

    driver: Driver
    start: str
    """A pattern for the start of the commands that have this form."""
    always: str
    """The options that each line has, in order."""
    sometimes: str = ""
    signs: int = 1
    """How many signs show that a line with only the first options was cut, and not typed so.

    One is that it has no line end, and the other that the file has a whole line of this form.
    """

    def missing(self, command: Command) -> list[str] | None:
        """Return the options that a command lacks at its end, or None if it does not have this form."""
        if (command.driver or "MIOpenDriver") != self.driver or not re.match(self.start, command.text):
            return None
        always, known = self.always.split(), f"{self.always} {self.sometimes}".split()
        given = list(filter(_OPTION.fullmatch, command.text.split()))
        kept = [option for option in given if option in always][: len(always)]
        if kept != always[: len(kept)]:
            return None
        is_start = all(any(one.startswith(option) for one in known) for option in given)
        return always[len(kept) :] if is_start or kept == always else None


_MIOPEN = LogForm(
    "MIOpenDriver",
    "conv",
    "-n -c -H -W -k -y -x -p -q -u -v -l -j -m -g -F -t",
    "--in_d --fil_d --pad_d --conv_stride_d --dilation_d --spatial_dim --in_layout --fil_layout --out_layout",
    signs=2,
)
_HIPBLASLT = LogForm(
    "hipblaslt-bench",
    "",
    "--api_method -m -n -k --lda --ldb --ldc --ldd --stride_a --stride_b --stride_c --stride_d --alpha --beta "
    "--transA --transB --batch_count --a_type --b_type --c_type --d_type --scale_type --bias_type --compute_type",
    "--lde --stride_e --alphai --betai --batch_mode --scaleA --scaleB --scaleC --scaleD --swizzleA --swizzleB "
    "--scaleAlpha_vector --gradient --use_e --bias_vector --bias_source --bias_stride --aux_type --splitk --wgm "
    "--algo_method --solution_index",
    signs=0,
)
_ROCBLAS_SIZES = "--transposeA --transposeB -m -n -k --alpha"
_ROCBLAS_OPTIONS = {
    "gemm": f"-r {_ROCBLAS_SIZES} --lda --ldb --beta --ldc",
    "gemm_batched": f"-r {_ROCBLAS_SIZES} --lda --ldb --beta --ldc --batch_count",
    "gemm_strided_batched": f"-r {_ROCBLAS_SIZES} --lda --stride_a --ldb --stride_b --beta --ldc --stride_c "
    "--batch_count",
    "gemm_ex": f"{_ROCBLAS_SIZES} --a_type --lda --b_type --ldb --beta --c_type --ldc --d_type --ldd --compute_type",
    "gemm(_strided)?_batched_ex": f"{_ROCBLAS_SIZES} --a_type --lda --b_type --ldb --beta --c_type --ldc --d_type "
    "--ldd --batch_count --compute_type",
}
_FORMS = (
    _MIOPEN,
    _HIPBLASLT,
    replace(_HIPBLASLT, always=f"{_HIPBLASLT.always} --activation_type", signs=1),  # Later releases add this.
    *(
        LogForm(
            "rocblas-bench",
            rf"-f {name}(_64)? ",
            f"-f {options}",
            "--stride_a --stride_b --stride_c --stride_d",
        )
        for name, options in _ROCBLAS_OPTIONS.items()
    ),
)


def whole_forms(commands: Iterable[Command]) -> frozenset[LogForm]:
    """Return the forms that some command has in whole."""
    return frozenset(form for command in commands for form in _FORMS if form.missing(command) == [])


@functools.lru_cache(maxsize=4096)
def whole_text(command: Command, is_ended: bool, in_file: Collection[LogForm]) -> str:
    """Return a command without any output that follows it. Raise an error if it may have been cut short."""
    words = command.text.split()
    is_logged_conv = command.is_from_miopen and command.text.startswith("conv")
    if is_logged_conv and (lacking := [option for option in _MIOPEN.always.split() if option not in words]):
        raise InputError(f"the command is cut short before {lacking[0]}")
    for form in reversed(_FORMS):
        if (missing := form.missing(command)) is None:
            continue
        if missing and sum([not is_ended, form in in_file]) >= form.signs:
            raise InputError(f"the command is cut short before {missing[0]}")
        if missing:
            continue
        if (last := form.always.split()[-1]) == "--batch_count":
            if not is_ended and words[-2] == last:
                raise InputError(f"{last} may be cut short, since no line end follows it")
        elif is_logged_conv or form is not _MIOPEN:
            return " ".join(words[: _end_of_options(words, words.index(last))])
    return command.text


def _end_of_options(words: Sequence[str], start: int) -> int:
    """Return the place of the first word after `start` that is neither an option nor its value."""
    pairs = enumerate(itertools.pairwise(words[start:]), start + 1)
    return next((place for place, pair in pairs if not any(map(_OPTION.fullmatch, pair))), len(words))
