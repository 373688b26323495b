"""The server and its workers stay inside the documented formula. `check_large.py` has ten times the size."""

import pytest

from tests.rpc import footprint


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(footprint.large_graph, marks=pytest.mark.slow),
        pytest.param(footprint.many_tensors, marks=pytest.mark.slow),
        pytest.param(footprint.queued_plans, marks=pytest.mark.slow),
        pytest.param(footprint.batches_of_small_tensors, marks=pytest.mark.slow),
        footprint.batches_of_large_tensors,
        footprint.queued_requests,
        footprint.impatient_streams,
    ],
)
def test_the_memory_formula_holds(scenario):
    assert footprint.share_of_the_promise(footprint.SCENARIOS[scenario], scenario) <= 1
