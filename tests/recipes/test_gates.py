"""Recurrent layers, whose gates lie side by side in one matrix."""

import os

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

from tests.recipes.plans import printed_rules, refusal

os.environ["KERAS_BACKEND"] = "jax"


def outputs_in_keras(kind, weights, x):
    import keras

    layer = getattr(keras.layers, kind)(
        4, return_sequences=True, kernel_initializer="zeros", recurrent_initializer="zeros"
    )
    layer.build(x.shape)
    biases = np.stack([weights["bias_ih_l0"], weights["bias_hh_l0"]])
    layer.set_weights([weights["weight_ih_l0"], weights["weight_hh_l0"], biases if kind == "GRU" else biases.sum(0)])
    return np.asarray(layer(x.numpy()))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_keras_gives_pytorchs_outputs_with_the_rules_that_a_gru_asks_for(embedded, kind):
    torch.manual_seed(0)
    layer, x, rules = getattr(nn, kind)(3, 4, batch_first=True), torch.randn(2, 5, 3), []
    if kind == "GRU":
        message = refusal("ROLE_UNDECIDED", embedded.convert, layer, preset="keras")
        assert "order = { G = [1, 0, 2] }" in message
        rules = printed_rules(message)
    weights = embedded.convert(layer, preset="keras", recipe={"rule": rules}, framework="numpy")
    np.testing.assert_allclose(outputs_in_keras(kind, weights, x), layer(x)[0].detach(), atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [nn.GRU(4, 4, 12, bidirectional=True), nn.GRU(12, 4, bias=False), nn.GRUCell(3, 1), nn.GRU(5, 2, 2)],
    ids=repr,
)
@pytest.mark.parametrize("prefix", ["", "encoder.rnn."])
def test_the_printed_rules_reorder_every_tensor_of_any_gru(embedded, layer, prefix):
    model, rules = {prefix + name: each.numpy() for name, each in layer.state_dict().items()}, []
    message = "more"
    while "more" in message:
        message = refusal("ROLE_UNDECIDED", embedded.pack, model, preset="keras", recipe={"rule": rules})
        rules += printed_rules(message)
    for name, result in embedded.pack(model, preset="keras", recipe={"rule": rules}).views().items():
        r, z, n = np.split(model[name], 3)
        np.testing.assert_array_equal(result, np.concatenate([z, r, n]).T)


def test_rules_for_the_matrices_alone_leave_the_biases_to_decide(embedded):
    rules = printed_rules(refusal("ROLE_UNDECIDED", embedded.convert, nn.GRU(3, 4), preset="keras"))
    recipe = {"rule": [rule for rule in rules if "weight" in rule["match"]]}
    assert "bias_hh_l0" in refusal("ROLE_UNDECIDED", embedded.convert, nn.GRU(3, 4), preset="keras", recipe=recipe)


def test_the_role_dense_only_transposes_a_gru(embedded):
    layer = nn.GRU(3, 4)
    result = embedded.convert(layer, preset="keras", recipe={"rule": [{"match": "weight_*", "role": "dense"}]})
    assert all(torch.equal(result[name], each.t()) for name, each in layer.state_dict().items())


@pytest.mark.parametrize(
    ("layer", "preset"),
    [(nn.GRU(3, 4), "flax"), (nn.LSTM(3, 6, proj_size=2), "keras"), (nn.LSTM(3, 3), "keras")],
    ids=repr,
)
def test_gates_that_are_in_the_targets_order_stop_nothing(embedded, layer, preset):
    result = embedded.convert(layer, preset=preset)
    assert all(torch.equal(result[name], each.t()) for name, each in layer.state_dict().items())


@pytest.mark.parametrize("preset", ["mlx", "flax"])
def test_the_gates_of_keras_own_gru_are_put_back_in_order(embedded, tmp_path, preset):
    import keras

    layer = keras.layers.GRU(4, name="gru", bias_initializer="random_normal")
    layer.build((1, 5, 3))
    model = {each.path: each.numpy() for each in layer.weights}
    save_file(model, tmp_path / "in", {"format": "tf"})
    rules = printed_rules(refusal("ROLE_UNDECIDED", embedded.convert, tmp_path / "in", preset=preset))
    for name, result in embedded.convert(tmp_path / "in", preset=preset, recipe={"rule": rules}).items():
        z, r, n = np.split(model[name], 3, -1)
        expected = np.concatenate([r, z, n], -1)
        np.testing.assert_array_equal(result, expected.T if preset == "mlx" and "kernel" in name else expected)
    assert not any(each.steps for each in embedded.convert(tmp_path / "in", preset="keras", dry_run=True).tensors)
