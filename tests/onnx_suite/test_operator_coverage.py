"""What tactica knows, against the standard and against the docs."""

import inspect

import numpy as np
import onnx
import operators_page
import pytest
from known_failures import GPU_FAILURES, IN_ANY_VERSION
from numpy.testing import assert_array_equal

import tactica.backend
from tactica.importer import registry

NEWEST = {"": 29, "ai.onnx.ml": 5}
"""The opsets that the docs promise."""


def forms_of_the_standard():
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(schema.since_version, 7) if schema.domain == "" else schema.since_version
        current = onnx.defs.get_schema(schema.name, opset, schema.domain)
        if opset <= NEWEST.get(schema.domain, 1) and current.since_version == schema.since_version:
            yield schema, opset


def test_every_form_of_every_operator_is_known_with_all_its_attributes():
    lacking = []
    for schema, opset in forms_of_the_standard():
        if not registry.is_known(schema.domain, schema.name, opset):
            lacking.append((schema.name, opset))
        elif lower := registry.find(schema.domain, schema.name, opset):
            taken = inspect.signature(lower).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
                lacking += [(schema.name, opset, name) for name in schema.attributes if name not in taken]
    assert lacking == []


def test_the_docs_list_every_operator_and_every_failure():
    page = operators_page.PAGE.read_text()
    names = [name for _, name in operators_page.listed_operators()]
    names += [text for (_, name), when in registry.HOSTED.items() if when for text in (name, when[1:])]
    wanted = [*names, *IN_ANY_VERSION, *GPU_FAILURES]
    assert [text for text in wanted if text not in page] == [], "run python tests/onnx_suite/operators_page.py"


def test_the_backend_runs_one_node(device):
    node, x = onnx.helper.make_node("TopK", ["x", "k"], ["top", "at"]), np.float32([1, 3, 2])
    results = tactica.backend.run_node(node, [x, np.int64([2])], device.upper())
    assert_array_equal(results.top, np.float32([3, 2]), strict=True)
    assert_array_equal(results["at"], np.int64([1, 2]), strict=True)
    with pytest.raises(tactica.Error, match="takes 2 inputs"):
        tactica.backend.run_node(node, [x], device.upper())
