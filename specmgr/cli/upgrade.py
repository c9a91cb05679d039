"""`specmgr upgrade`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from specmgr.cli.arguments import OutputOption, SpecsArgument, TrustOption, VerboseOption
from specmgr.cli.printing import abridged, check_release, tell, write_output
from specmgr.core.errors import Diagnostic, InputError, Severity, SpecmgrError, counted, printable
from specmgr.core.files import Source, check_output

if TYPE_CHECKING:
    from specmgr.commands.upgrade import UpgradedSpec

_WORDS = {
    "unchanged": "unchanged",
    "proved": "upgraded and proved",
    "unproved": "upgraded but unproved",
    "retune": "needs tuning again",
}
_UNMATCHED = "no match in the model"
_MOST_NAMES = 8


def upgrade(
    ctx: typer.Context,
    specs: SpecsArgument,
    output: OutputOption = None,
    in_place: Annotated[bool, Option("--in-place", help="Replace each spec with its upgrade.")] = False,
    diff: Annotated[bool, Option("--diff", help="Print the changes, not the upgraded spec.")] = False,
    drop_dead: Annotated[
        bool, Option("--drop-dead", help="Leave out the rules that need tuning again, and write the rest.")
    ] = False,
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="Also prove the rules on this model.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="T", help="auto, cpu, or a chip such as gfx942. Default: from the specs.")
    ] = None,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", min=1, help="How many compilers prove rules at once.")
    ] = None,
    trust: TrustOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Bring specs from older IREE releases back to life. Several are linked, unless --in-place."""
    check_release()
    from specmgr.commands.upgrade import upgrade
    from specmgr.iree.ir.mlir import BYTECODE_MAGIC

    if in_place and output:
        raise InputError("-o and --in-place both say where to write; choose one of them")
    for path in specs:
        if in_place and (str(path) == "-" or Source(str(path)).read(4) == BYTECODE_MAGIC):
            raise InputError(f"--in-place needs a text file, which {printable(str(path))} is not; use -o")
    if output:
        check_output(output, [*specs, model] if model else specs)
    result = upgrade(
        specs, model=model, target=target, drop_dead=drop_dead, jobs=jobs, compiler_flags=ctx.obj, trust=trust
    )
    for spec in result.specs:
        _report(spec, drop_dead)
    if result.text is None:
        dead = [spec for spec in result.specs if spec.text is None]
        if repairs := [f"@{r.name}" for s in dead for r in s.rules if r.repair and r.status == "retune"]:
            cause = f"without {', '.join(repairs)} IREE's own config is wrong or does not compile"
            raise SpecmgrError(printable(f"wrote nothing, since {cause}; tune the model again"))
        if hopeless := [s.file for s in dead if all(rule.status == "retune" for rule in s.rules)]:
            raise SpecmgrError(
                printable(
                    f"wrote nothing: no rule of {', '.join(hopeless)} can be saved; tune the model again"
                )
            )
        raise SpecmgrError("wrote nothing, since some rules need tuning again; --drop-dead writes the rest")
    if diff:
        write_output(None, _encoded("".join(spec.diff for spec in result.specs)))
    if in_place:
        for spec in result.specs:
            if spec.text is not None and _encoded(spec.text) != Path(spec.file).read_bytes():
                write_output(Path(spec.file), _encoded(spec.text))
    elif output or not diff:
        write_output(output, _encoded(result.text))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _report(spec: "UpgradedSpec", drop_dead: bool) -> None:
    file = printable(spec.file)
    for rule in spec.rules:
        severity: Severity = "error" if rule.status == "retune" else "remark"
        words = _WORDS[rule.status]
        if rule.status == "retune" and drop_dead and not rule.repair:
            severity, words = "warning", f"{words}, and is left out"
        elif rule.unmatched:
            severity, words = "warning", f"{words}, but {_UNMATCHED}"
        tell(Diagnostic(severity, printable(f"@{rule.name}: {words}: {rule.reason}"), file, rule.line, 1))
    counts: Counter[str] = Counter(rule.status for rule in spec.rules)
    tally = ", ".join(f"{counts[status]} {words}" for status, words in _WORDS.items() if status in counts)
    if unmatched := [printable(f"@{rule.name}") for rule in spec.rules if rule.unmatched]:
        tally += f"; {_UNMATCHED}: {abridged(unmatched, _MOST_NAMES)}"
    tell(f"{file}: {counted(len(spec.rules), 'rule')}: {tally}; changes: {', '.join(spec.changes) or 'none'}")
