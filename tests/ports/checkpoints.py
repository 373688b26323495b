"""Checkpoints to convert, and what a trained one must come back as."""

import json

import pytest
import safetensors.torch
import torch


def real(repository):
    """A case that `make test` leaves out, because it downloads a model."""
    return pytest.param(repository, marks=pytest.mark.real_model, id=repository.partition("/")[2])


def randomized(model):
    """A new model's biases are all zeros and its norms all ones, which would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.2)
    return model.eval()


def read_weights(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files, folder
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def write_weights(path, tensors):
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return path


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def perturb(tensor):
    """Stands for training. An element's new value depends only on its old one, so it is the same in any layout."""
    return 0.25 - tensor


def perturbed(tensors, unchanged=()):
    return {name: each if name in unchanged else perturb(each) for name, each in tensors.items()}


def assert_equal(found, expected):
    assert expected and found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def assert_close(found, expected, tolerance=1e-4):
    """Equal but for the order of float32 sums. The tolerance is a fraction of the largest value."""
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def load_strictly(model_class, folder):
    """transformers' loader, which by itself only warns of weights that are missing or left over."""
    model, problems = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    return model
