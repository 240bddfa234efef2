"""Writes the tables of docs/operators.md from the code: python tests/onnx_suite/operators_page.py"""

import itertools
import re
from pathlib import Path

from known_failures import GPU_FAILURES, IN_ANY_VERSION

from tactica.importer import ops, registry
from tactica.onnx_model import graphs

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
LISTED_AFTER = 28
"""The newest opset of onnx 1.23, so that the page is the same with that and with later releases."""
DOMAINS = {"": "The default one", registry.ANY_DOMAIN: "Any"}


def own_operators():
    """Without those that plugins have added, or that only the importer writes."""
    modules = {key: getattr(forms[min(forms)], "__module__", "") for key, forms in registry.LOWERINGS.items()}
    own = (key for key, module in modules.items() if module.startswith((ops.__name__, registry.__name__)))
    return {key for key in own if key[0] != "tactica.internal"}


def listed_operators():
    return sorted(key for key in own_operators() if graphs.schema(*key, LISTED_AFTER) is None)


def operator_tables():
    """What runs on the host, and then the operators that are not standard. All the standard ones are there."""
    hosted = sorted((when, name) for (_, name), when in registry.HOSTED.items() if (_, name) in own_operators())
    yield from ("| Operators | When they run on the host |", "|---|---|")
    for when, group in itertools.groupby(hosted, lambda pair: pair[0]):
        yield f"| {', '.join(dict.fromkeys(name for _, name in group))} | {when[0].upper()}{when[1:]} |"
    yield from ("", f"| Domain | Operators beyond those of opset {LISTED_AFTER} |", "|---|---|")
    extra = listed_operators()
    homes = {}
    for domain, name in extra:
        homes.setdefault(name, []).append(DOMAINS.get(domain, f"`{domain}`"))
    rows = sorted((", ".join(domains), name) for name, domains in homes.items())
    for domains, group in itertools.groupby(rows, lambda row: row[0]):
        yield f"| {domains} | {', '.join(name for _, name in group)} |"
    yield ""


def _failure_table():
    yield from ("| Tests | Why they fail |", "|---|---|")
    failures = IN_ANY_VERSION | GPU_FAILURES
    for reason, names in itertools.groupby(failures, failures.get):
        yield f"| {', '.join(f'`{name}`' for name in names)} | {reason} |"
    yield ""


def _filled(page, label, lines):
    pattern = f"(?<=<!-- generated: {label} -->\n).*?(?=<!-- end -->)"
    return re.sub(pattern, lambda _: "\n".join(["", *lines, ""]), page, count=1, flags=re.DOTALL)


if __name__ == "__main__":
    page = _filled(PAGE.read_text(), "operators", operator_tables())
    PAGE.write_text(_filled(page, "failures", _failure_table()))
