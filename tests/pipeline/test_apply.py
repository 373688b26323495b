import json
import time

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import restride
from tests.refusals import refused

_VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def _doubled_in_place(values):
    values *= 2
    return values


def test_functions_run_before_the_rules_and_are_cast_back(client):
    weights = {"h.0.A_log": _VALUES.astype(ml_dtypes.bfloat16), "h.1.w": _VALUES, "count": np.array(3)}
    functions = {"h.{n}.A_log": lambda own: -np.exp(own.astype(np.float32)), "count": lambda own: own + 1}
    recipe = {"rule": [{"match": "*.A_log", "rename": "*.A", "from": "OI", "to": "IO"}]}
    found = client.convert(weights, apply=functions, recipe=recipe)
    assert found["h.0.A"].tobytes() == (-np.exp(_VALUES)).astype(ml_dtypes.bfloat16).T.tobytes()
    np.testing.assert_array_equal(found["h.1.w"], _VALUES)
    assert found["count"] == 4


def test_a_function_that_writes_in_place_damages_no_source(tmp_path):
    weights, file = {"w": _VALUES.copy()}, tmp_path / "w.safetensors"
    save_file(weights, file)
    for source in (weights, file):
        np.testing.assert_array_equal(restride.convert(source, apply={"w": _doubled_in_place})["w"], 2 * _VALUES)
    for source in (weights, load_file(file)):
        np.testing.assert_array_equal(source["w"], _VALUES)


def test_a_function_is_called_once_a_tensor_by_one_thread_and_not_in_a_dry_run(tmp_path):
    weights, events = {name: np.zeros((3000, 1024), np.float32) for name in "abc"}, []

    def function(values):
        events.append("enter")
        time.sleep(0.01)
        events.append("leave")
        return values + 1

    restride.prepare(weights, tmp_path / "out.safetensors", apply={"*": function}, dry_run=True)
    assert not events
    restride.prepare(weights, tmp_path / "out.safetensors", apply={"*": function})
    assert events == ["enter", "leave"] * 3
    assert all((own == 1).all() for own in load_file(tmp_path / "out.safetensors").values())


@pytest.mark.parametrize(("pattern", "factors"), [("*", (2, 2)), ("lm_head.*", (1, 2)), ("wte.*", (2, 1))])
def test_only_the_tied_names_that_match_change(tmp_path, pattern, factors):
    weights = {"wte.weight": _VALUES, "lm_head.weight": _VALUES}
    restride.prepare(
        weights, tmp_path / "out", config={"tie_word_embeddings": True}, apply={pattern: _doubled_in_place}
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] == (pattern == "*")
    found = restride.convert(weights, apply={pattern: _doubled_in_place})
    for name, factor in zip(weights, factors, strict=True):
        np.testing.assert_array_equal(found[name], factor * _VALUES)


def test_a_result_may_go_into_its_own_source():
    weights = {"a": np.ones((3000, 1024), np.float32), "b": np.full((3000, 1024), 5, np.float32)}
    swap = {"rule": [{"match": "a", "rename": "b"}, {"match": "b", "rename": "a"}]}
    restride.convert(weights, apply={"*": _doubled_in_place}, recipe=swap, into=weights)
    assert (weights["a"] == 10).all()
    assert (weights["b"] == 2).all()


@pytest.mark.parametrize("kind", [KeyError, FileNotFoundError])
def test_the_functions_own_exception_names_the_tensor(tmp_path, kind):
    def function(_):
        raise kind("mine")

    with pytest.raises(kind, match=r"fc\.weight"):
        restride.prepare({"fc.weight": _VALUES}, tmp_path / "out.safetensors", apply={"*": function})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("functions", "reason", "word"),
    [
        ({"halv": np.exp}, "RULE_MATCHES_NOTHING", "half"),
        ({"h*": np.exp, "half": np.exp}, "RULE_MATCHES_NOTHING", "earlier"),
        ({"half": np.transpose}, "INVALID_ARGUMENT", "(3, 2)"),
        ({"half": lambda _: None}, "INVALID_ARGUMENT", "None"),
        ({"half": lambda own: own * 1j}, "INVALID_ARGUMENT", "complex"),
        ({"half": lambda _: _VALUES * 1e6}, "CAST_OVERFLOW", "half"),
        ({"ids": lambda own: own * 1e10}, "CAST_OVERFLOW", "ids"),
        ({"fc.weight": np.negative}, "INVALID_ARGUMENT", "dequantize"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(functions, reason, word):
    weights = {"half": _VALUES.astype(np.float16), "ids": np.arange(3, dtype=np.int32)}
    weights |= {"fc.weight": _VALUES.astype(ml_dtypes.float8_e4m3fn), "fc.weight_scale": np.ones((2, 1), np.float32)}
    with refused(reason, word):
        restride.convert(weights, apply=functions)


def test_reverse_is_refused():
    with refused("NOT_REVERSIBLE", "inverse"):
        restride.convert({"w": _VALUES}, apply={"w": np.exp}, reverse=True, like={"w": _VALUES})


def test_a_head_that_a_file_holds_as_a_copy_is_untied_when_it_changes(tmp_path):
    save_file({"wte.weight": _VALUES, "lm_head.weight": _VALUES.copy()}, source := tmp_path / "in.safetensors")
    restride.prepare(source, tmp_path / "out", config={"tie_word_embeddings": True}, apply={"lm_head.*": np.negative})
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"tie_word_embeddings": False}
