"""The oneDNN presets against libdnnl's own reorder."""

import subprocess
from ctypes.util import find_library
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import missing
from tests.recipes.plans import packed

WINDOWS = {"w": (3,), "hw": (3, 2), "dhw": (2, 3, 2)}
# The role, the groups, then each group's outputs and inputs, and oneDNN's name for the result. No count fills a block.
CASES = {
    "plain": ("conv", 1, 19, 21, "OI{window}{block}i{block}o"),
    "grouped": ("conv", 3, 10, 17, "gOI{window}{block}i{block}o"),
    "depthwise": ("depthwise", 20, 1, 1, "Goi{window}{block}g"),
    "multiplied": ("depthwise", 20, 2, 1, "Goi{window}{block}g"),
    "transposed": ("conv_transpose", 1, 19, 21, "OI{window}{block}i{block}o"),
    "grouped-transposed": ("conv_transpose", 3, 10, 17, "gOI{window}{block}i{block}o"),
}


@pytest.fixture(scope="module")
def reorder(tmp_path_factory, program):
    if not find_library("dnnl"):
        missing("oneDNN (libdnnl-dev) is not installed")
    compiler, program = program("c++"), tmp_path_factory.mktemp("onednn") / "reorder"
    subprocess.run([compiler, Path(__file__).with_name("onednn_reorder.cpp"), "-ldnnl", "-o", program], check=True)

    def run(weights, source_tag, target_tag):
        command = [program, source_tag, target_tag, *map(str, weights.shape)]
        return subprocess.run(command, input=weights.tobytes(), capture_output=True, check=True).stdout

    return run


@pytest.mark.parametrize(("case", "window", "block"), list(product(CASES, WINDOWS, [8, 16])))
def test_the_bytes_equal_onednns_reorder(embedded, reorder, case, window, block):
    role, groups, outputs, inputs, tag = CASES[case]
    logical = np.random.default_rng(0).random((groups, outputs, inputs, *WINDOWS[window]), dtype=np.float32)
    stored = np.concatenate(logical.swapaxes(1, 2) if role == "conv_transpose" else logical)
    rules = [{"match": "w", "role": role, "sizes": {"G": groups}}]
    ours = packed(embedded, {"w": stored}, preset=f"onednn-{block}", recipe={"rule": rules})["w"]
    if (tag[0], window, block) == ("G", "dhw", 8):
        # oneDNN 2 has no name for Goidhw8g. Merging two unblocked axes that stay side by side moves no byte.
        logical, window = logical.reshape(groups, outputs, inputs, -1, logical.shape[-1]), "hw"
    plain = (logical, f"goi{window}") if groups > 1 else (logical[0], f"oi{window}")
    assert ours.tobytes() == reorder(*plain, tag.format(window=window, block=block))


def test_dense_weights_are_left_alone(embedded):
    weight = np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(packed(embedded, {"fc.weight": weight}, preset="onednn-8")["fc.weight"], weight)
