"""What a deployed server with a store must be able to do. It needs no torch, so it also runs where the wheel is."""

import gguf
import ml_dtypes
import numpy as np

WEIGHT = "up_proj.weight"
Q5_0, Q8_0 = gguf.GGMLQuantizationType.Q5_0, gguf.GGMLQuantizationType.Q8_0


def use_the_store(client, folder):
    values = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    _follow_a_trainer(client, values.astype(ml_dtypes.bfloat16))
    _decode_and_encode_gguf(client, values, folder)


def _follow_a_trainer(client, first):
    """A recipe with rules is planned in a worker process."""
    second, recipe = first.copy(), {"rule": [{"match": WEIGHT, "from": "OI", "to": "IO"}]}
    second[::7, 3] += 1
    with client.publisher("policy", keep=2) as publisher:
        for step, weight in enumerate((first, second), 1):
            publisher.publish({WEIGHT: weight}, step=step)
    client.tag("policy", "prod", 2)
    held = client.fetch("policy", 1, recipe=recipe)
    client.fetch("policy", "prod", recipe=recipe, into=held, have=1)
    assert held[WEIGHT].tobytes() == second.T.tobytes()

    encoded = client.fetch("policy", quantize="q8_0")[WEIGHT]
    assert np.array_equal(encoded, gguf.quantize(second.astype(np.float32), Q8_0))


def _decode_and_encode_gguf(client, values, folder):
    """The server decodes Q5_0 with the `gguf` package."""
    blocks = gguf.quantize(values, Q5_0)
    writer = gguf.GGUFWriter(folder / "source.gguf", "llama")
    writer.add_tensor("blk.0.ffn_up.weight", blocks, raw_dtype=Q5_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    client.publish("blocks", folder / "source.gguf")
    client.pull("blocks", folder / "pulled.gguf", dequantize=True, dtype="float32")
    (pulled,) = gguf.GGUFReader(folder / "pulled.gguf").tensors
    assert np.array_equal(pulled.data, gguf.dequantize(blocks, Q5_0))
