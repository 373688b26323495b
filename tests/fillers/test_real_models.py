import numpy as np
import pytest

from tests.fillers.graphs import run_filled, session, spreads_over
from tests.refusals import refused

pytestmark = pytest.mark.real_model


@pytest.fixture
def minilm(hub):
    return hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture
def piper(hub):
    return hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def test_minilm_runs_on_ids_from_all_of_its_tables_and_a_mask_of_ones(embedded, minilm):
    inputs = run_filled(embedded, minilm)
    assert all(spreads_over(ids, 30522) for ids in inputs["input_ids"])
    assert set(inputs["token_type_ids"].flat) == {0, 1}
    assert (inputs["attention_mask"] == 1).all()


def test_minilm_takes_512_positions_and_no_more(embedded, minilm):
    assert run_filled(embedded, minilm, 1, dims={"sequence_length": 512})["input_ids"].shape == (1, 1, 512)
    with refused("CONTRADICTORY_CONSTRAINTS", "sequence_length = 513"):
        embedded.fill_inputs(minilm, dims={"sequence_length": 513})


def test_piper_runs_on_all_its_phonemes_with_their_number_as_the_length(embedded, piper):
    inputs = run_filled(embedded, piper)
    assert all(spreads_over(ids, 256) for ids in inputs["input"])
    assert (inputs["input_lengths"] == inputs["input"].shape[-1]).all()


def test_pipers_scales_are_unproven_and_can_be_set(embedded, piper):
    evidence = embedded.fill_inputs(piper).evidence
    assert [name for name in evidence if not evidence[name].proven] == ["scales"]
    filled = embedded.fill_inputs(piper, ranges={"scales": (0.75, 0.75)}, dims={"phonemes": 7})
    assert filled.tensors["scales"].tolist() == [0.75] * 3 and filled.evidence["scales"].proven
    assert filled.tensors["input_lengths"].tolist() == [7]
    assert np.isfinite(session(piper).run(None, filled.tensors)[0]).all()
