import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from restride_server.kernel import Cast, Constant, Copy, Input, Output, Program, Scratch, View
from restride_server.service.stages import cut_into_stages


def in_stages(stages, data):
    results = []
    for stage in stages:
        results.append(np.full(stage.output_bytes, 0xEE, np.uint8))
        Program(stage.plan).run([data[: stage.input_bytes].copy()], results[-1:])
        data = data[stage.input_bytes :]
    assert not data.size
    return np.concatenate(results)


@st.composite
def views(draw):
    """A buffer, and a view of it that is transposed, flipped or thinned out."""
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    buffer = np.random.default_rng(draw(st.integers(0, 9))).integers(1, 200, shape, np.uint8)
    view = buffer[tuple(slice(None, None, draw(st.sampled_from([1, 1, 1, -1, 2]))) for _ in shape)]
    return buffer, view.transpose(draw(st.permutations(range(len(shape)))))


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(views(), min_size=1, max_size=4), st.integers(1, 40), st.data())
def test_stages_together_do_what_the_plan_does(sources, stage_bytes, data):
    plan, expected = [], b""
    for index in data.draw(st.permutations(range(len(sources)))):
        buffer, view = sources[index]
        source = View(Input(index), view.ctypes.data - buffer.ctypes.data, view.strides)
        plan.append(Copy(1, view.shape, source, View(Output(0), len(expected), view.copy().strides)))
        expected += view.tobytes()
        gap = data.draw(st.integers(0, 20))
        plan.append(Copy(1, (gap,), View(Constant(b"\0"), 0, (0,)), View(Output(0), len(expected), (1,))))
        expected += bytes(gap)
    stages = cut_into_stages(tuple(plan), [buffer.size for buffer, _ in sources], [len(expected)], stage_bytes)
    if stages:
        assert in_stages(stages, np.concatenate([buffer.ravel() for buffer, _ in sources])).tobytes() == expected


def test_a_batch_is_cut_between_its_images():
    plan = (Copy(1, (10, 4, 3), View(Input(0), 0, (12, 1, 4)), View(Output(0), 0, (12, 3, 1))),)
    assert [stage[:2] for stage in cut_into_stages(plan, [120], [120], 50)] == [(48, 48), (48, 48), (24, 24)]


def test_a_transpose_of_the_outer_axis_is_not_cut():
    plan = (Copy(1, (10, 12), View(Input(0), 0, (1, 10)), View(Output(0), 0, (12, 1))),)
    assert cut_into_stages(plan, [120], [120], 50) == []


def test_a_plan_with_a_temporary_is_not_cut():
    there = Copy(1, (120,), View(Input(0), 0, (1,)), View(Scratch(), 0, (1,)))
    back = Copy(1, (120,), View(Scratch(), 0, (1,)), View(Output(0), 0, (1,)))
    assert cut_into_stages((there, back), [120], [120], 50) == []


def widening(rows, scale_strides):
    scale = View(Constant(np.arange(rows, dtype=np.float32).tobytes()), 0, scale_strides)
    cast = Cast("uint8", "float32", scale=scale)
    return (Copy(1, (rows, 100), View(Input(0), 0, (100, 1)), View(Output(0), 0, (400, 4)), cast),)


def test_a_cast_is_cut_with_its_scale():
    data = np.random.default_rng(0).integers(0, 256, (10, 100), np.uint8)
    stages = cut_into_stages(widening(10, (4, 0)), [1000], [4000], 3000)
    assert [stage[:2] for stage in stages] == [(700, 2800), (300, 1200)]
    expected = data * np.arange(10, dtype=np.float32)[:, None]
    assert in_stages(stages, data.ravel()).tobytes() == expected.tobytes()


def test_a_long_scale_is_not_copied_into_every_stage():
    assert cut_into_stages(widening(1000, (4, 0)), [100_000], [400_000], 3000) == []
