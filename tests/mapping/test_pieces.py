"""A tensor in pieces, against NumPy's indexing of the whole."""

import itertools

import numpy as np
import pytest

from restride.errors import InputError
from restride.mapping.interfaces import Window
from restride.mapping.pieces import Pieces, Region, tiling
from restride.mapping.windows import ArrayReader


def random_regions(rng, start, shape, depth=4):
    """Cuts that form no grid, some of which leave an empty piece."""
    if not depth or not shape or rng.random() < 0.1:
        return [Region(start, shape)]
    axis = rng.integers(len(shape))
    cut = int(rng.integers(shape[axis] + 1))

    def changed(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    return [
        *random_regions(rng, changed(start, start[axis] + cut), changed(shape, shape[axis] - cut), depth - 1),
        *random_regions(rng, start, changed(shape, cut), depth - 1),
    ]


def in_pieces(rng, whole):
    regions = random_regions(rng, (0,) * whole.ndim, whole.shape)
    views = [whole[*(slice(at, at + size) for at, size in zip(*region, strict=True)), ...] for region in regions]
    readers = [ArrayReader(view.copy(order=rng.choice(["C", "F"]))) for view in views]
    return Pieces(tiling(whole.shape, regions), readers, whole.dtype)


@pytest.mark.parametrize("seed", range(40))
def test_any_window_has_the_elements_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(1, 9, seed % 4)))
    whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    reader = in_pieces(rng, whole)
    np.testing.assert_array_equal(reader.read(), whole, strict=True)
    for _ in range(20):
        base = whole if rng.random() < 0.5 else whole.reshape(-1, shape[0] if shape else 1)
        view = base[*(slice(rng.integers(size), None, rng.integers(1, 4)) for size in base.shape), ...]
        view = view.transpose(rng.permutation(view.ndim))
        window = Window(view.shape, int(view.flat[0]), tuple(stride // 4 for stride in view.strides))
        np.testing.assert_array_equal(reader.read(window), view, strict=True)
        out = np.zeros(view.shape, np.int32, order="F")
        reader.read(window, out)
        np.testing.assert_array_equal(out, view)


def test_a_window_inside_one_piece_is_a_view():
    halves = [np.arange(6).reshape(2, 3), np.arange(6, 12).reshape(2, 3)]
    cut = tiling((4, 3), [Region((0, 0), (2, 3)), Region((2, 0), (2, 3))])
    window = Pieces(cut, [*map(ArrayReader, halves)], halves[0].dtype).read(Window((2, 2), 7, (3, 1)))
    assert window.tolist() == [[7, 8], [10, 11]]
    assert np.shares_memory(window, halves[1])


def test_a_search_finds_only_the_pieces_that_meet():
    regions = [Region((2 * row, 2 * column), (2, 2)) for row, column in itertools.product(range(30), repeat=2)]
    assert [*tiling((60, 60), regions).meeting((3, 10), (5, 11))] == [35, 65]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Region((1, 0), (2, 3)), r"at \(0, 0\) in a overlaps the piece of shape \(2, 3\) at \(1, 0\) in b"),
        (Region((2, 0), (1, 3)), "hold 9 of the 12 elements"),
        (Region((2, 1), (2, 3)), "in b does not lie in"),
        (Region((2,), (6,)), "in b does not lie in"),
        (Region((-2, 0), (2, 3)), "in b does not lie in"),
    ],
)
def test_pieces_must_hold_each_element_once(second, message):
    with pytest.raises(InputError, match=message):
        tiling((4, 3), [Region((0, 0), (2, 3)), second], ["a", "b"])
