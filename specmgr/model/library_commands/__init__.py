"""Make a model of a list or a log of MIOpenDriver's and fusilli's commands, with a function for each problem."""

import codecs
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import Diagnostic, InputError, printable
from specmgr.core.files import Source
from specmgr.iree.ir.host_code import REPEATS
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
from specmgr.model.library_commands.problems import Library, MatmulProblem, Problem, UnsupportedCommandError
from specmgr.model.library_commands.torch_text import TorchFunction, TorchTensor

_MOST_LISTED = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A comment starts a word, since `-#` is one of MIOpenDriver's options. fusilli's lists mark lines with `[SKIP]`.
_COMMENT = re.compile(r"(?:^|\s)#.*|^\s*(?://|\[SKIP\]).*")
_DRIVER = re.compile(
    r"(?:^|[\s/\\])(MIOpenDriver|iree-boo-driver|fusilli_benchmark_driver)(?:\.exe)?(?=\s|$)"
)
_LOGGED = re.compile(r"MIOpen(?:\(\w+\))?: ")
# `uniq -c` puts a count first. A longer number, or one before other words, is more likely a time or a process.
_COUNT = re.compile(
    rf"\s*([1-9][0-9]{{0,6}})\s+(?={_LOGGED.pattern}|\S*(?:MIOpenDriver|driver)|conv|gemm|matmul|--)"
)
_FUSILLI_RUN_OPTIONS = re.compile(r"(?:\s*(?:(?:--iter|--device|-i|-D)[\s=]+\d+|--dump|-d)(?=\s))+")
_SHELL_SYNTAX = re.compile(r"\s(?:\d?>|[|&])|;")
_OTHER_OPS = re.compile(r"(?:conv\w*fp8|bnorm|pool|activ|softmax|layernorm|sdpa|aten::)\w*")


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
    """Read a file of commands. One error lists all its wrong lines, and lines for other ops get a warning."""
    lines = list(_lines(source))
    # A program's own output is mixed into a log, but a list of commands should hold nothing else.
    is_log = any(_LOGGED.search(text) for _, text in lines)
    problems: dict[Problem, LoggedCommand] = {}
    errors: list[Diagnostic] = []
    skipped: dict[str, list[int]] = defaultdict(list)
    for number, text in lines:
        count = _COUNT.match(text)
        command, library = _without_prefix(text[count.end() :] if count else text)
        try:
            found = _read_command(command, library, is_log)
        except UnsupportedCommandError as error:
            skipped[printable(str(error))].append(number)
        except InputError as error:
            errors.append(Diagnostic("error", printable(str(error)), source.name, number, 1))
        else:
            for problem in found:
                first = problems.get(problem, LoggedCommand(number, command, 0))
                problems[problem] = replace(first, repeats=first.repeats + (int(count[1]) if count else 1))
    if errors:
        listed = "\n".join(map(str, errors[:_MOST_LISTED]))
        more = f"\nand {len(errors) - _MOST_LISTED} more lines" if len(errors) > _MOST_LISTED else ""
        raise InputError(listed + more)
    warnings = [f"{source.name}: skipped {_line_numbers(numbers)}: {why}" for why, numbers in skipped.items()]
    if not problems:
        raise InputError("\n".join([f"{source.name} has no convolution or matmul to tune", *warnings]))
    return CommandLog(source.name, problems, tuple(warnings))


def _lines(source: Source) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank without its comment, and joined to the next if it ends in a backslash."""
    data = source.read()
    # PowerShell writes redirected output in UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", errors="replace")
    # A lone CR in a log is from a progress bar, and editors do not count it as a line.
    lines = [*text.split("\n" if "\n" in text else "\r"), ""]
    first, parts = 1, []
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line).rstrip()
        # What a log has before MIOpen's prefix may hold a `#` that starts no comment.
        if logged := _LOGGED.search(line):
            before = line[: logged.start()]
            line = "" if before.lstrip()[:1] == "#" else before + _COMMENT.sub("", line[logged.start() :])
        else:
            line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if (joined := " ".join(parts)).strip():
                yield first, joined
            first, parts = number + 1, []


def _without_prefix(line: str) -> tuple[str, Library | None]:
    """Return a line's command, and its library if the line names a driver or has the options of one."""
    # BOO's driver prints `>>> ` before each command.
    text = re.sub(r"[\"']", "", line).strip().removeprefix(">>> ")
    driver = _DRIVER.search(text)
    text = _SHELL_SYNTAX.split(text[driver.end() :] if driver else text)[0]
    run_options = _FUSILLI_RUN_OPTIONS.match(text)
    command = " ".join(text[run_options.end() if run_options else 0 :].split())
    if driver:
        return command, "fusilli" if driver[1].startswith("fusilli") else "BOO"
    return command, "fusilli" if run_options else None


@functools.lru_cache(maxsize=4096)  # The log of a training run has the same commands for each step.
def _read_command(command: str, library: Library | None, is_log: bool) -> Sequence[Problem]:
    name, *words = command.split() or [""]
    if not is_log or library or (words and words[0].startswith("-")):
        if name == "matmul":
            return read_fusilli_matmul(words)
        if name == "conv" and (library == "fusilli" if library else is_fusilli_conv(words)):
            return read_fusilli_conv(words)
        if name in CONV_ELEMENTS:
            return read_miopen_conv(name, words)
        if name in GEMM_ELEMENTS:
            return read_miopen_gemm(name, words)
        if _OTHER_OPS.fullmatch(name) or (library and re.fullmatch(r"(?!conv|gemm|matm)\w+", name)):
            raise UnsupportedCommandError(f"{name} is not supported")
    if is_log and not (library and name.startswith(("conv", "gemm"))):
        raise UnsupportedCommandError("there is no command")
    known = ", ".join([*CONV_ELEMENTS, *GEMM_ELEMENTS, "matmul"])
    raise InputError(f"'{name[:40]}' is not a command; the commands are {known}")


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
        results = [_matmul(function, problem)]
    else:
        results = (boo_convolution if problem.library == "BOO" else fusilli_convolution)(function, problem)
    strict = "torch.assume_strict_symbolic_shapes, " if problem.library == "fusilli" else ""
    return function.text(name, results, f'{strict}iree.reflection = {{{REPEATS} = "{repeats}"}}')


def _matmul(function: TorchFunction, matmul: MatmulProblem) -> TorchTensor:
    """Add the arguments and the ops of a matmul, for which both libraries use PyTorch's own op."""
    batch = [matmul.batch] if matmul.batch > 1 else []

    def operand(index: int, rows: int, columns: int) -> TorchTensor:
        order = list(range(len(batch) + 2))
        if matmul.transposed[index]:
            order[-2], order[-1] = order[-1], order[-2]
        shape = [[*batch, rows, columns][dim] for dim in order]
        return function.permute(function.argument("ab"[index], shape, matmul.elements[index]), order)

    a, b = operand(0, matmul.m, matmul.k), operand(1, matmul.k, matmul.n)
    shape, element = [*batch, matmul.m, matmul.n], matmul.elements[2]
    op = "matmul" if matmul.library == "fusilli" else "bmm" if batch else "mm"
    product = function.aten(op, a, b, shape=shape, element=matmul.bias_element or element)
    if not matmul.bias_element:
        return product
    bias = function.argument("bias", [1, 1, matmul.n] if batch else [1, matmul.n], matmul.bias_element)
    return function.aten("add.Tensor", product, bias, 1, shape=shape, element=element)
