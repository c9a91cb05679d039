"""Say what the check of a whole model rests on: which weights come from files, and which inputs from the user."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from specmgr.dispatch.extract import Lowering
from specmgr.results import CheckBasis

ParameterKeys = Mapping[tuple[str, str], Collection[str]]
"""The names of the weights in each file, by its scope and its path."""


def check_basis(lowering: Lowering, files: ParameterKeys) -> CheckBasis:
    wanted = {(parameter.scope, parameter.key) for parameter in lowering.parameters}
    counts = Counter[str]()
    for (scope, path), keys in files.items():
        found = wanted & {(scope, key) for key in keys}
        counts[path] += len(found)
        wanted -= found
    calls = lowering.calls[:1] if lowering.sizes else lowering.calls
    given = [value.given for call in calls for value in call.inputs if not value.storage]
    return CheckBasis(dict(counts), len(wanted), sum(given), len(given) - sum(given))


def unused_file_warnings(lowering: Lowering, files: ParameterKeys) -> Iterator[str]:
    counts = check_basis(lowering, files).weights_by_file
    for (_, path), keys in (entry for entry in files.items() if not counts[entry[0][1]]):
        if not lowering.parameters:
            advice = "the model loads none by name"
        elif named := next((parameter for parameter in lowering.parameters if parameter.key in keys), None):
            advice = f"write --parameters {named.scope + '=' if named.scope else ''}{path}"
        else:
            advice = f"the model's have names such as '{lowering.parameters[0].key}'"
        yield f"{path} gives none of the model's weights; {advice}"
