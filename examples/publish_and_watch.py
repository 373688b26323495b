"""A torch trainer publishes every few steps. A torch worker and a JAX worker each load their own form of each version.

    restride serve --store models &
    python examples/publish_and_watch.py torch-worker &
    python examples/publish_and_watch.py jax-worker &
    python examples/publish_and_watch.py trainer

The model learns to tell which half of an image is brighter. The trainer moves the tag `prod` to each new version, and
the workers print their accuracy as they follow it. Start them with a higher --until, and they also follow a rollback:

    restride tag brighter-half@1 prod --server 127.0.0.1:50051
"""

import argparse
import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

import restride

NAME, TAG = "brighter-half", "prod"


def examples(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    images = np.random.default_rng(seed).standard_normal((size, 1, 8, 8), np.float32)
    return images, (images[:, 0, :4].sum((1, 2)) > images[:, 0, 4:].sum((1, 2))).astype(np.int64)


def network() -> Any:
    from torch import nn

    layers = {"conv": nn.Conv2d(1, 4, 3, padding=1), "tanh": nn.Tanh(), "flat": nn.Flatten(), "head": nn.Linear(256, 2)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def trainer(client: restride.Client) -> Iterator[tuple[int, str]]:
    import torch

    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    # Every run starts again from step 1, which only `force` allows.
    with client.publisher(NAME, dtype="bfloat16", keep=10, force=True) as publisher:
        for step in count(1):
            images, labels = map(torch.from_numpy, examples(step, 256))
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                future = publisher.publish(model, step=step, metadata={"loss": loss.item()})
            elif step % 20 == 10 and step > 20:  # The upload has had ten steps to finish.
                yield client.tag(NAME, TAG, future.result()), f"released at step {step}"


def torch_worker(client: restride.Client) -> Iterator[tuple[int, str]]:
    """Each version's changes go into a spare model, so that a failed fetch cannot spoil the serving one."""
    import torch

    serving = network().to(torch.bfloat16)
    spare, (images, labels) = copy.deepcopy(serving), examples(0, 1000)
    serving_version = spare_version = None
    for version in client.watch(NAME, tag=TAG):
        client.fetch(NAME, version, into=spare, have=spare_version)
        serving, spare = spare, serving
        serving_version, spare_version = version, serving_version
        answers = serving(torch.from_numpy(images).bfloat16()).argmax(1).numpy()
        yield version, f"accuracy {np.mean(answers == labels):.3f}"


def jax_worker(client: restride.Client) -> Iterator[tuple[int, str]]:
    """Gets Flax's layouts and names in float32, and never imports torch."""
    import jax

    @jax.jit
    def predict(weights: dict[str, jax.Array], images: jax.Array) -> jax.Array:
        layouts = "NCHW", "HWIO", "NCHW"
        features = jax.lax.conv_general_dilated(images, weights["conv.kernel"], (1, 1), "SAME", None, None, layouts)
        features = jax.numpy.tanh(features + weights["conv.bias"][:, None, None]).reshape(len(images), -1)
        return (features @ weights["head.kernel"] + weights["head.bias"]).argmax(1)

    images, labels = examples(0, 1000)
    recipe = {"preset": "flax", "dtype": "float32", "names": {"weight": "kernel"}}
    for version in client.watch(NAME, tag=TAG):
        weights = client.fetch(NAME, version, recipe=recipe, framework="jax")
        yield version, f"accuracy {np.mean(predict(weights, images) == labels):.3f}"


def main() -> None:
    roles = {"trainer": trainer, "torch-worker": torch_worker, "jax-worker": jax_worker}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=roles)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--until", type=int, default=5, help="stop at this version")
    arguments = parser.parse_args()
    with restride.connect(arguments.server) as client:
        for version, result in roles[arguments.role](client):
            print(f"{arguments.role}: version {version}, {result}", flush=True)
            if version >= arguments.until:
                break


if __name__ == "__main__":
    main()
