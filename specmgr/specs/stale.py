"""What still parses but has stopped working."""

import re
from collections.abc import Iterator

from specmgr.specs.spec import Finding, Rule, Spec

RETIRED_KEYS = {
    "subgroup_m_count": "subgroup_basis",
    "subgroup_n_count": "subgroup_basis",
    "thread_basis": "lane_basis",
    "attention_qk_matmul": "col_major = true",
    "attention_pv_matmul": "col_major = true",
    "denormal-fp-math-f32": "iree_codegen.denormal_fp_math_f32",
}

# On a GPU these have become `linalg.generic` by the time that a spec runs.
GENERALIZED_OP = (
    r"linalg\.(?:(?:batch_)?matmul(?:_transpose_[ab])?|matvec|vecmat|dot|(?:depthwise_)?conv_\dd\w*)"
)

_RETIRED_KEY = re.compile(rf"""[{{ ]"?({"|".join(RETIRED_KEYS)})"?(?= =|[,}}])""")
_OLD_ATTENTION = re.compile(
    r"= iree_linalg_ext\.attention\b|\.match\.attention\b|\[\"iree_linalg_ext\.attention\"\]"
)
_NAMED_OP = re.compile(rf'= ({GENERALIZED_OP}) |operation_name \S+ \[(?:"({GENERALIZED_OP})"(?:, )?)+\]')


def stale_findings(spec: Spec) -> Iterator[Finding]:
    for rule in spec.rules:
        if reasons := list(stale_reasons(rule)):
            message = f"@{rule.name} is out of date: {'; '.join(reasons)}; run `specmgr upgrade`"
            yield Finding("stale-syntax", "warning", spec.file, rule.matcher.line, rule.name, message)


def stale_reasons(rule: Rule) -> Iterator[str]:
    text = "\n".join(symbol.text for symbol in rule.symbols)
    if _OLD_ATTENTION.search(text):
        yield "specs now see attention as online_attention"
    if "#iree_gpu." in text and (named := _NAMED_OP.search(text)):
        yield f"on a GPU, specs see {named[1] or named[2]} as linalg.generic"
    if "#iree_cpu.pipeline" in text and "#iree_codegen.lowering_config<" in text:
        yield "CPU pipelines now read #iree_cpu.lowering_config"
    for key in dict.fromkeys(_RETIRED_KEY.findall(text)):
        yield f"IREE ignores '{key}' and reads '{RETIRED_KEYS[key]}'"
