"""What help(), inspect, dir() and type checkers show of the public API."""

import inspect
import pickle
import pydoc
import re
import sys

import pytest

import kithgraph
from kithgraph.commands import COMMANDS
from kithgraph.proximity.settings import QuerySettings
from tests.api.stub import render_stub
from tests.end_to_end.pipeline import ROOT, run_command


def test_stub_is_current():
    stub = (ROOT / "lib" / "kithgraph" / "__init__.pyi").read_text()
    assert stub == render_stub(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_function_declares_and_documents_every_setting(command):
    function = getattr(kithgraph, command.function_name)
    parameters = inspect.signature(function).parameters
    fields = command.settings_class.model_fields
    assert parameters.keys() == fields.keys() - {"per_input"} | {"output_type"}
    assert command.function_name in dir(kithgraph)
    for name, parameter in parameters.items():
        assert parameter.annotation is not parameter.empty
        assert re.search(rf"^    {name}: \S", function.__doc__, re.M)
        if name in fields and not fields[name].is_required():
            assert parameter.default == fields[name].default


def test_help_shows_types_defaults_and_bounds():
    text = " ".join(pydoc.plain(pydoc.render_doc(kithgraph.similarity)).split())
    assert "similarity(graph: Input, *," in text
    assert "top_k: int | None = None" in text
    assert "Applies only with `top_k`" in text
    assert "Must be ≥ 1 and ≤ 100000." in text


def test_proximity_declares_its_settings():
    parameters = inspect.signature(kithgraph.Proximity).parameters
    assert list(parameters) == QuerySettings.list_option_names()
    assert parameters["top_k"].default == 20
    assert "top_k: The number of nodes" in pydoc.render_doc(kithgraph.Proximity)


def test_rwr_omits_the_settings_of_other_methods():
    parameters = inspect.signature(kithgraph.rwr).parameters
    assert list(parameters)[:2] == ["graph", "queries"]
    assert "restart_probability" in parameters
    assert not {"method", "model", "loss_width"} & parameters.keys()
    with pytest.raises(kithgraph.UserError, match="Call `quint`"):
        kithgraph.rwr("edges.csv", method="margin")


def test_invalid_calls_name_the_argument():
    with pytest.raises(kithgraph.UserError, match="Did you mean 'top_k'"):
        kithgraph.similarity("edges.csv", topk=3)
    with pytest.raises(TypeError, match=r"route\(\): missing a required argument: 'questions'"):
        kithgraph.route("model")
    with pytest.raises(TypeError, match="multiple values for argument 'graph'"):
        kithgraph.similarity("a.csv", graph="b.csv")
    with pytest.raises(AttributeError, match="'kithgraph' has no attribute 'similarty'"):
        _ = kithgraph.similarty


def test_functions_are_pickled_by_name():
    assert pickle.loads(pickle.dumps(kithgraph.quint)) is kithgraph.quint


def test_listing_and_loading_functions_imports_no_numerical_library():
    program = (
        "import kithgraph, sys; dir(kithgraph); kithgraph.similarity; kithgraph.route;"
        "print({'numba', 'pandas', 'pyarrow', 'pyspark'} & sys.modules.keys())"
    )
    assert run_command(sys.executable, "-c", program).stdout == "set()\n"
