"""Make a model of a list or a log of kernel libraries' commands, with a function for each problem."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import Diagnostic, InputError, printable
from specmgr.core.files import Source
from specmgr.iree.ir.host_code import REPEATS
from specmgr.model.library_commands.aten import ATEN_OPS, read_aten
from specmgr.model.library_commands.blas import read_hipblaslt, read_rocblas, read_tunable_op
from specmgr.model.library_commands.boo import (
    CONV_ELEMENTS,
    GEMM_ELEMENTS,
    boo_convolution,
    read_miopen_conv,
    read_miopen_gemm,
)
from specmgr.model.library_commands.fusilli import (
    fusilli_convolution,
    is_fusilli_conv,
    read_fusilli_conv,
    read_fusilli_matmul,
)
from specmgr.model.library_commands.lines import Command, Line, read_lines
from specmgr.model.library_commands.log_forms import whole_forms, whole_text
from specmgr.model.library_commands.problems import (
    AttentionProblem,
    ConvProblem,
    Library,
    MatmulProblem,
    Problem,
    UnsupportedCommandError,
)
from specmgr.model.library_commands.torch_ops import attention_ops, matmul_ops
from specmgr.model.library_commands.torch_text import TorchFunction

_MOST_LISTED = 20
_OTHER_OPS = re.compile(r"(?:conv\w*fp8|bnorm|pool|activ|softmax|layernorm|sdpa|aten::)\w*")
_PROFILE = re.compile(r"- \{ ?(?:rocblas_)?function:")
_THREAD_OR_COUNT = (
    "the number at the start is taken for a thread's id; if it is a count, put a space before it"
)


@dataclass(frozen=True)
class LoggedCommand:
    """The first line that asks for a problem, and how many times the whole file does."""

    line: int
    text: str
    repeats: int


@dataclass(frozen=True)
class CommandLog:
    """The distinct problems of a file, in the order in which it first has them."""

    name: str
    problems: Mapping[Problem, LoggedCommand]
    warnings: tuple[str, ...]

    @property
    def libraries(self) -> set[Library]:
        return {problem.library for problem in self.problems}

    def functions(self) -> Iterator[str]:
        for problem, first in self.problems.items():
            name = f"line{first.line}_{problem.label}"
            function = _problem_function(problem, name, first.repeats, self.name, first.line)
            yield f"// {printable(first.text)}\n{function}"


def read_commands(source: Source) -> CommandLog:
    """Read a file of commands. In a list, one error names all the wrong lines. In a log, they are skipped."""
    lines = read_lines(source)
    commands = {line.command for line in lines}
    forms = whole_forms(commands)
    # A program's own output is mixed into a log, but a list of commands should hold nothing else.
    is_log = any(form.driver != "MIOpenDriver" for form in forms) or any(
        one.is_from_miopen or one.is_echoed or one.driver == "TunableOp" for one in commands
    )
    problems: dict[Problem, LoggedCommand] = {}
    errors: list[Diagnostic] = []
    skipped: dict[str, list[int]] = defaultdict(list)
    doubted: dict[str, list[int]] = defaultdict(list, _thread_doubts(lines))
    for line in lines:
        try:
            text = whole_text(line.command, line.is_ended, forms)
            found = _read_command(text, line.command, is_log)
        except UnsupportedCommandError as error:
            skipped[printable(str(error))].append(line.number)
        except InputError as error:
            errors.append(Diagnostic("error", printable(str(error)), source.name, line.number, 1))
        else:
            for problem in found:
                first = problems.get(problem, LoggedCommand(line.number, text, 0))
                problems[problem] = replace(first, repeats=first.repeats + line.count)
            for doubt in {doubt for one in found if isinstance(one, ConvProblem) for doubt in one.doubts}:
                doubted[doubt].append(line.number)
    if errors and not is_log:
        listed = "\n".join(map(str, errors[:_MOST_LISTED]))
        more = f"\nand {len(errors) - _MOST_LISTED} more lines" if len(errors) > _MOST_LISTED else ""
        raise InputError(listed + more)
    warnings = [
        *(f"{source.name}: skipped {_line_numbers(numbers)}: {why}" for why, numbers in skipped.items()),
        *([f"{source.name}: {_unreadable(errors)}"] if errors else []),
        *(f"{source.name}: {_line_numbers(numbers)}: {doubt}" for doubt, numbers in sorted(doubted.items())),
    ]
    if not problems:
        raise InputError("\n".join([f"{source.name} has no convolution or matmul to tune", *warnings]))
    return CommandLog(source.name, problems, tuple(warnings))


@functools.lru_cache(maxsize=4096)  # The log of a training run has the same commands for each step.
def _read_command(text: str, command: Command, is_log: bool) -> Sequence[Problem]:
    driver = command.driver
    if driver == "TunableOp":
        return read_tunable_op(text)
    if driver == "hipblaslt-bench":
        return read_hipblaslt(text.split())
    if driver == "rocblas-bench":
        return read_rocblas(text.split())
    if _PROFILE.match(text):
        switches = "ROCBLAS_LAYER=2 or HIPBLASLT_LOG_MASK=32"
        raise UnsupportedCommandError(f"a profile in YAML is not supported; log with {switches}")
    name, *words = text.split() or [""]
    if not is_log or driver or (words and words[0].startswith(("-", "["))):
        if name == "matmul":
            return read_fusilli_matmul(words)
        if name == "conv" and (driver == "fusilli" if driver else is_fusilli_conv(words)):
            return read_fusilli_conv(words)
        if name in CONV_ELEMENTS:
            return read_miopen_conv(name, words, command.is_from_miopen)
        if name in GEMM_ELEMENTS:
            return read_miopen_gemm(name, words)
        if name in ATEN_OPS:
            return read_aten(name, words)
        if _OTHER_OPS.fullmatch(name) or (driver and re.fullmatch(r"(?!conv|gemm|matm)\w+", name)):
            raise UnsupportedCommandError(f"{name[:60]} is not supported")
    if is_log and not (driver and name.startswith(("conv", "gemm"))):
        raise UnsupportedCommandError("there is no command")
    known = ", ".join(
        [*CONV_ELEMENTS, *GEMM_ELEMENTS, "matmul", *ATEN_OPS, "hipblaslt-bench", "rocblas-bench"]
    )
    raise InputError(f"'{name[:40]}' is not a command; the commands are {known}")


def _thread_doubts(lines: Sequence[Line]) -> dict[str, list[int]]:
    """Return a warning's lines if threads' ids may be counts, which is so where no command comes twice."""
    numbered = [line for line in lines if line.has_thread]
    if numbered and len({line.command for line in numbered}) == len(numbered):
        return {_THREAD_OR_COUNT: [line.number for line in numbered]}
    return {}


def _unreadable(errors: Sequence[Diagnostic]) -> str:
    counted = f"{len(errors)} commands" if len(errors) > 1 else "1 command"
    places = _line_numbers([error.line for error in errors])
    first = f"on line {errors[0].line}, " if len(errors) > 1 else ""
    return f"skipped {counted} that cannot be read, on {places}: {first}{errors[0].message}"


def _line_numbers(numbers: Sequence[int]) -> str:
    noun = "lines" if len(numbers) > 1 else "line"
    more = f" and {len(numbers) - _MOST_LISTED} more" if len(numbers) > _MOST_LISTED else ""
    return f"{noun} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"


def _problem_function(problem: Problem, name: str, repeats: int, file: str, line: int) -> str:
    """Print a function that a run calls `repeats` times. IREE's errors in it name that line of the file."""
    escaped = "".join(
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in file.encode(errors="replace")
    )
    function = TorchFunction(f'loc("{escaped}":{line}:1)')
    if isinstance(problem, MatmulProblem):
        results = [matmul_ops(function, problem)]
    elif isinstance(problem, AttentionProblem):
        results = [attention_ops(function, problem)]
    else:
        results = (boo_convolution if problem.library == "BOO" else fusilli_convolution)(function, problem)
    strict = "torch.assume_strict_symbolic_shapes, " if problem.library == "fusilli" else ""
    return function.text(name, results, f'{strict}iree.reflection = {{{REPEATS} = "{repeats}"}}')
