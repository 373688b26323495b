"""Models of many kinds, as torch exports them, run in ONNX Runtime on what is filled with no overrides."""

import functools

import numpy as np
import pytest

from tests.fillers import architectures, modules
from tests.fillers.graphs import run_filled, spreads_over

CASES = modules.CASES | architectures.CASES
# The newer exporter takes seconds for each, so it gets those whose graphs differ most.
BY_DYNAMO = ["recommender", "recommender_max", "graph_network", "gpt2_past", "encoder"]
SLOW = pytest.mark.slow
EXPORTS = [*((name, "script") for name in CASES), *(pytest.param(name, "dynamo", marks=SLOW) for name in BY_DYNAMO)]
# The rows of the tables that the inputs index.
TABLES = {
    **{name: {"input_ids": 1000} for name in architectures.CASES if name not in architectures.WITHOUT_TEXT},
    **{name: {"items": 5000, "user": 300} for name in CASES if name.startswith("recommender")},
    "decoder": {"input_ids": 2000, "position_ids": 40},
    "weighted_bags": {"a": 5000},
    "fixed_bags": {"x": 900},
    "encoder": {"x": 800},
    "packed_lstm": {"tokens": 800},
    "classifier": {"label": 10},
    "diffusion": {"step": 1000, "label": 10},
    "graph_network": {"edges": 32, "kinds": 6},
    "pooling": {"d": 500},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    @functools.cache
    def export(name, exporter):
        return modules.export(CASES[name], folder / f"{name}-{exporter}.onnx", dynamo=exporter == "dynamo")

    return export


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_it_runs_for_twenty_seeds_on_ids_that_cover_their_tables_and_masks_of_ones(embedded, exported, name, exporter):
    inputs = run_filled(embedded, exported(name, exporter))
    for tensor, rows in TABLES.get(name, {}).items():
        assert spreads_over(inputs[tensor], rows), tensor
    assert all((values == 1).all() for tensor, values in inputs.items() if tensor.endswith("attention_mask"))


@pytest.mark.parametrize("exporter", ["script", pytest.param("dynamo", marks=SLOW)])
def test_bags_share_out_all_the_items_and_none_is_empty(embedded, exported, exporter):
    inputs = embedded.fill_inputs(exported("recommender", exporter)).tensors
    assert inputs["offsets"][0] == 0 and np.diff([*inputs["offsets"], len(inputs["items"])]).min() > 0


@pytest.mark.parametrize(
    ("name", "exporter"), [("llama_past", "script"), pytest.param("gpt2_past", "dynamo", marks=SLOW)]
)
def test_a_decoders_mask_covers_its_cache_and_its_new_tokens(embedded, exported, name, exporter):
    inputs = embedded.fill_inputs(exported(name, exporter)).tensors
    assert inputs["past_key_values.0.key"].shape[2] == 16
    assert inputs["attention_mask"].shape[1] == 16 + inputs["input_ids"].shape[1]


def test_each_column_covers_its_own_table(embedded, exported):
    x = run_filled(embedded, exported("tabular", "script"))["x"]
    assert all(spreads_over(x[..., column], rows) for column, rows in enumerate([7, 2000, 90]))


def test_a_padding_mask_hides_nothing_and_a_length_is_the_whole_sequence(embedded, exported):
    assert not embedded.fill_inputs(exported("encoder", "script")).tensors["y"].any()
    inputs = embedded.fill_inputs(exported("speech", "script")).tensors
    assert inputs["audio"].shape == (1, 16_000) and inputs["lengths"].tolist() == [16_000]
