"""Builds the models of other libraries on the meta device, so that nothing is downloaded or allocated."""

import importlib
import inspect
import json
import pkgutil
from functools import partial

import torch

# Small values for the arguments that have no default.
ARGUMENTS = {
    **{"spatial_dims": 3, "in_channels": 4, "out_channels": 5, "num_classes": 10, "img_size": 96, "image_size": 224},
    **{"channels": (16, 32, 64), "strides": (2, 2), "in_shape": (4, 32, 32), "out_shape": (5, 32, 32), "classes": 10},
    **{"latent_size": 20, "patch_size": 16, "dim": 192, "depth": 2, "heads": 4, "mlp_dim": 384, "n_input_channels": 4},
}


def in_transformers():
    """One class of each family, with a head if it has one."""
    import transformers
    from transformers.models.auto import modeling_auto

    def build(family, name):
        return getattr(transformers, name)(transformers.AutoConfig.for_model(family))

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes = {}
    for title, table in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("_NAMES"):
            for family, names in table.items():
                if "For" not in classes.get(family, ""):
                    classes[family] = names if isinstance(names, str) else names[0]
    return {family: partial(build, family, name) for family, name in classes.items()}


def in_diffusers():
    from diffusers import models

    def build(name):
        return getattr(models, name)()

    return {name: partial(build, name) for name in dir(models) if name[0].isupper()}


def in_pytorchcv():
    """The first model of each file."""
    from pytorchcv import models

    def build(file):
        module = importlib.import_module(f"pytorchcv.models.{file}")
        return getattr(module, next(name for name in module.__all__ if name.islower()))()

    return {file.name: partial(build, file.name) for file in pkgutil.iter_modules(models.__path__)}


def in_monai():
    from monai.networks import nets

    builders = {}
    for kind in vars(nets).values():
        if inspect.isclass(kind) and issubclass(kind, torch.nn.Module):
            needed = [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
            builders[kind.__name__] = partial(kind, **{name: ARGUMENTS[name] for name in needed if name in ARGUMENTS})
    return builders


LIBRARIES = {"transformers": in_transformers, "diffusers": in_diffusers, "pytorchcv": in_pytorchcv, "monai": in_monai}


def built(builder):
    """The model and the text of its config.json, or None for one that needs another package or other arguments."""
    try:
        with torch.device("meta"):
            model = builder()
    except Exception:
        return None
    if not isinstance(model, torch.nn.Module):
        return None
    config = getattr(model, "config", None)
    if hasattr(config, "to_json_string"):
        return model, config.to_json_string(use_diff=False)
    return model, json.dumps({"_class_name": type(model).__name__, **config}, default=str) if config else ""
