"""Boxes and layouts in plain NumPy. The tensors have the axes A, B and C."""

import math
import re

import numpy as np

LAYOUTS = ["ABC", "CAB", "CBA", "A(BC)", "(CA)B", "ABC2b", "BCA3b2a", "ACB2c3a2c", "2aBAC", "CAB4c", "(AB)C3c"]


def laid_out(logical, layout):
    """`logical`, which has the axes ABC, in a layout."""
    tokens = re.findall(r"\((\w+)\)|(\d*)([a-zA-Z])", layout)
    axes = [(letter, int(block or 0)) for merged, block, one in tokens for letter in merged or one.upper()]
    array, names = logical, []
    for letter in "ABC":
        blocks = [(index, block) for index, (each, block) in enumerate(axes) if each == letter and block]
        at, step = len(names), math.prod(block for _, block in blocks)
        array = np.pad(array, [(0, -size % step * (axis == at)) for axis, size in enumerate(array.shape)])
        array = array.reshape(*array.shape[:at], -1, *(block for _, block in blocks), *array.shape[at + 1 :])
        names += [axes.index((letter, 0)), *(index for index, _ in blocks)]
    array = array.transpose(np.argsort(names))
    sizes = iter(array.shape)
    return array.reshape([math.prod(next(sizes) for _ in merged or one) for merged, _, one in tokens])


def pairs(box):
    """Each element that a box takes, with its place."""
    return [
        (box.source_offset + int(np.dot(k, box.source_strides)), box.offset + int(np.dot(k, box.strides)))
        for k in np.ndindex(box.shape)
    ]
