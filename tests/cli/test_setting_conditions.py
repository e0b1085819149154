"""Every declared condition rejects its setting when it fails, and accepts it when it holds."""

import itertools

import pandas as pd
import pytest

from kithgraph.cli.options import build_settings_options
from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.proximity.settings import QuerySettings
from kithgraph.settings import SettingCondition, format_flag

SETTINGS_CLASSES = {name: command.settings_class for name, command in COMMANDS.items()}
SETTINGS_CLASSES["Proximity"] = QuerySettings

# Options as name=value, or as a name alone for an input.
WMW_CASE = (["queries method=localized", "queries method=basic"], ["queries", "queries method=rwr"])
MARGIN_CASE = ([""], ["method=rwr", "method=localized"])
GRAPH_CASE = (["similarity", "laplacian", "follows"], [""])
CASES = {
    # (command, option): (contexts that accept it, contexts that reject it)
    ("similarity", "pairs"): ([""], ["top_k=5"]),
    ("similarity", "friendship=true"): ([""], ["top_k=5", "pairs"]),
    ("similarity", "measure=cosine"): ([""], ["friendship=true"]),
    ("similarity", "min_similarity=0.5"): ([""], ["friendship=true"]),
    ("similarity", "min_shared=2"): (["", "top_k=5", "pairs"], ["friendship=true"]),
    ("similarity", "approximate=true"): (["top_k=5"], ["", "top_k=5 measure=weighted-jaccard"]),
    ("similarity", "budget=100"): (["top_k=5 approximate=true"], ["top_k=5"]),
    ("fit", "laplacian"): ([""], ["similarity"]),
    ("fit", "follows"): ([""], ["similarity", "laplacian"]),
    ("fit", "lambda1=0.1"): GRAPH_CASE,
    ("fit", "max_neighbours=5"): (["similarity"], ["", "similarity users"]),
    ("fit", "tune=false"): ([""], ["objective=paper"]),
    ("fit", "rerank=true"): ([""], ["objective=paper"]),
    ("fit", "encoder=some/model"): (["", "rerank=true"], ["objective=paper", "rerank=false"]),
    ("evaluate experts", "laplacian"): ([""], ["similarity"]),
    ("evaluate experts", "follows"): ([""], ["similarity", "laplacian"]),
    ("evaluate experts", "lambda1=0.1"): GRAPH_CASE,
    ("evaluate experts", "max_neighbours=5"): GRAPH_CASE,
    ("evaluate experts", "encoder=some/model"): ([""], ["rerank=false"]),
    ("route", "willing=false"): (["candidates"], [""]),
    ("route", "backtest=true"): (["answers"], [""]),
    ("route", "explore=0.1"): ([""], ["candidates"]),
    ("route", "load_period=day"): (["max_load=3"], [""]),
    ("route", "assign=answers"): (["max_load=3"], [""]),
    ("quint", "lookalike_share=0"): MARGIN_CASE,
    ("quint", "model"): MARGIN_CASE,
    ("quint", "node_features"): MARGIN_CASE,
    ("quint", "seed=1"): ([""], [*MARGIN_CASE[1], "model"]),
    ("quint", "cooldown=3"): (["sent as_of=2027-01-05"], [""]),
    ("quint", "hard=true"): (["queries"], [""]),
    ("quint", "taylor_order=3"): (["queries method=taylor"], ["queries", "method=taylor"]),
    ("quint", "loss_width=0.1"): (WMW_CASE[0], [*WMW_CASE[1], "method=basic"]),
    ("quint", "edit_penalty=2"): (WMW_CASE[0], [*WMW_CASE[1], "method=basic"]),
    ("Proximity", "lookalike_share=0.1"): MARGIN_CASE,
    ("Proximity", "model"): MARGIN_CASE,
    ("Proximity", "node_features"): MARGIN_CASE,
    ("Proximity", "seed=1"): ([""], [*MARGIN_CASE[1], "model"]),
    ("Proximity", "taylor_order=3"): (["method=taylor"], ["", "method=rank-one"]),
    ("Proximity", "loss_width=0.1"): (["method=rank-one"], ["", "method=rwr"]),
    ("Proximity", "edit_penalty=2"): (["method=taylor"], ["", "method=rwr"]),
}


def build_settings(command, options):
    """Return validated settings of `command` from space-separated name=value `options`."""
    settings_class = SETTINGS_CLASSES[command]
    values = {
        name: "x" for name, field in settings_class.model_fields.items() if field.is_required()
    }
    for option in options.split():
        name, _, value = option.partition("=")
        values[name] = value or pd.DataFrame({"x": [1, 2]})
    return settings_class.from_options(values)


@pytest.mark.parametrize(("command", "option"), CASES)
def test_setting_is_rejected_unless_it_applies(command, option):
    accepting_contexts, rejecting_contexts = CASES[command, option]
    name = option.partition("=")[0]
    flag = format_flag(f"no_{name}" if option.endswith("=false") else name)
    for context in accepting_contexts:
        assert build_settings(command, f"{option} {context}").is_set(name)
    for context in rejecting_contexts:
        with pytest.raises(UserError, match=f"{flag} applies only with"):
            build_settings(command, f"{option} {context}")
    [cli_option] = [o for o in build_settings_options(SETTINGS_CLASSES[command]) if o.name == name]
    assert "Applies only with" in cli_option.help


def test_every_declared_condition_has_a_case():
    declared, active, covered = set(), set(), set()
    for command, settings_class in SETTINGS_CLASSES.items():
        for name, field in settings_class.model_fields.items():
            declared |= {item for item in field.metadata if isinstance(item, SettingCondition)}
            if conditions := settings_class.get_conditions(name):
                active.update(conditions)
                covered.add((command, name))
    assert covered == {(command, option.partition("=")[0]) for command, option in CASES}
    assert declared == active  # A condition with a misspelt name is active in no command.


@pytest.mark.parametrize(
    ("command", "options"),
    [
        *itertools.product(sorted(SETTINGS_CLASSES.keys() - {"embed"}), [""]),
        ("embed", "graph"),
        ("quint", "method=rwr"),
        ("similarity", "friendship=true"),
        ("fit", "objective=paper lambda1=0 max_neighbours=0 rerank=false encoder=none"),
        ("route", "candidates explore=0"),
    ],
)
def test_stored_parameters_are_valid_settings(command, options):
    settings = build_settings(command, options)
    parameters = settings.get_parameters()
    assert (
        type(settings).from_options(parameters | settings.get_inputs()).get_parameters()
        == parameters
    )
