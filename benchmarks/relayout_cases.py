"""The permutations that the relayout benchmark times."""

import math
import random
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np

from restride_server.kernel import allocate


@dataclass(frozen=True)
class Case:
    """The work is `x.transpose(axes)`, made contiguous."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    offset_bytes: int = 16
    """From a cache line to each array. NumPy's own large arrays start 16 bytes in."""
    target: str | None = None
    """The dtype to cast to."""
    is_normalised: bool = False
    """The last axis is channels, each with its own scale and shift."""

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift, which are ImageNet's."""
        mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
        return 1 / (255 * deviation), -mean / deviation

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        memory = allocate(self.offset_bytes + math.prod(shape) * dtype.itemsize)
        return memory[self.offset_bytes :].view(dtype).reshape(shape)

    def source(self) -> np.ndarray:
        # Small whole numbers survive a peer that converts them, and a prime period shows any misplaced element.
        period = np.random.default_rng(0).integers(0, 127, 100_003).astype(self.dtype)
        source = self.empty(self.shape, period.dtype)
        source.reshape(-1)[:] = np.resize(period, source.size)
        return source

    def expected(self, source: np.ndarray) -> np.ndarray:
        if self.is_normalised:
            scale, shift = self.factors()
            source = source * scale + shift
        return source.transpose(self.axes).astype(self.target or self.dtype, order="C")


MODEL_CASES = (
    Case("activations NCHW to NHWC", "float32", (32, 64, 56, 56), (0, 2, 3, 1)),
    Case("activations NHWC to NCHW", "float32", (32, 56, 56, 64), (0, 3, 1, 2)),
    Case("half activations", "float16", (32, 256, 56, 56), (0, 2, 3, 1)),
    Case("int8 activations", "int8", (64, 128, 56, 56), (0, 2, 3, 1)),
    Case("video to planes", "uint8", (16, 1080, 1920, 3), (0, 3, 1, 2)),
    Case("planes to video", "uint8", (16, 3, 1080, 1920), (0, 2, 3, 1)),
    Case("image batch", "float32", (64, 224, 224, 3), (0, 3, 1, 2)),
    Case("weights OIHW to HWIO", "float32", (1024, 1024, 3, 3), (2, 3, 1, 0)),
    Case("weights OIHW to OHWI", "float32", (1024, 1024, 3, 3), (0, 2, 3, 1)),
    Case("language model matrix", "float16", (4096, 11008), (1, 0)),
    Case("square matrix", "float32", (4096, 4096), (1, 0)),
    Case("NCHW to NCHW4c", "int8", (64, 32, 4, 56, 56), (0, 1, 3, 4, 2)),
    Case("NCHW to NCHW8c", "float32", (32, 16, 8, 56, 56), (0, 1, 3, 4, 2)),
    Case("OIHW to OIHW16i16o", "float32", (64, 16, 64, 16, 3, 3), (0, 2, 4, 5, 3, 1)),
    Case("attention heads", "float16", (8, 2048, 32, 64), (0, 2, 1, 3)),
)

# The same kinds as MODEL_CASES, in other sizes.
MORE_MODEL_CASES = (
    Case("activations NCHW to NHWC", "float32", (24, 96, 60, 80), (0, 2, 3, 1)),
    Case("activations NHWC to NCHW", "float32", (48, 38, 38, 128), (0, 3, 1, 2)),
    Case("half activations", "float16", (16, 320, 64, 64), (0, 2, 3, 1)),
    Case("int8 activations", "int8", (96, 384, 28, 28), (0, 2, 3, 1)),
    Case("video to planes", "uint8", (24, 720, 1280, 3), (0, 3, 1, 2)),
    Case("planes to video", "uint8", (24, 3, 720, 1280), (0, 2, 3, 1)),
    Case("image batch", "float32", (32, 299, 299, 3), (0, 3, 1, 2)),
    Case("weights OIHW to HWIO", "float32", (1280, 640, 3, 3), (2, 3, 1, 0)),
    Case("weights OIHW to OHWI", "float32", (768, 384, 5, 5), (0, 2, 3, 1)),
    Case("language model matrix", "float16", (3584, 9472), (1, 0)),
    Case("square matrix", "float32", (3000, 3000), (1, 0)),
    Case("NCHW to NCHW4c", "int8", (32, 48, 4, 80, 80), (0, 1, 3, 4, 2)),
    Case("NCHW to NCHW16c", "float32", (48, 16, 16, 28, 28), (0, 1, 3, 4, 2)),
    Case("OIHW to OIHW8i8o", "float32", (160, 8, 96, 8, 3, 3), (0, 2, 4, 5, 3, 1)),
    Case("attention heads", "float16", (4, 1500, 20, 128), (0, 2, 1, 3)),
)

MATRIX_CASES = tuple(
    Case(f"{dtype} {rows}x{columns}", dtype, (rows, columns), (1, 0))
    for dtype, shapes in (
        ("float16", ((4096, 4096), (2048, 8192), (5120, 3456), (2048, 11008), (3000, 5000), (4099, 5003))),
        ("float32", ((4096, 4096), (2048, 8192), (2560, 3456), (768, 11008), (3000, 3000), (3001, 4099))),
    )
    for rows, columns in shapes
)

UNCHANGED_CASES = tuple(Case(f"{size} MiB", "float32", (size << 18,), (0,)) for size in (24, 64, 256))

CHANNEL_CASES = tuple(
    Case(f"{dtype}, {channels} channels {direction} planes", dtype, shape, (0, 2, 1))
    for dtype, images in (("uint8", 24), ("float16", 12), ("float32", 6))
    for channels in (2, 3, 4)
    for direction, shape in (("to", (images, 600 * 800, channels)), ("from", (images, channels, 600 * 800)))
)

CAST_CASES = tuple(
    Case(f"{name}, {target}", "float32", shape, axes, target=target)
    for target in ("bfloat16", "float16")
    for name, shape, axes in (
        ("square matrix", (4096, 4096), (1, 0)),
        ("language model matrix", (2048, 5632), (1, 0)),
        ("NCHW to NHWC", (32, 128, 56, 56), (0, 2, 3, 1)),
        ("NHWC to NCHW", (32, 56, 56, 128), (0, 3, 1, 2)),
    )
)

IMAGE_CASES = tuple(
    Case(f"{count} of {height}x{width}", "uint8", (count, height, width, 3), (0, 3, 1, 2), 16, "float32", True)
    for count, height, width in ((64, 224, 224), (32, 299, 299), (8, 640, 640), (1, 1080, 1920), (4, 224, 224))
)


def random_cases(count: int, seed: int) -> list[Case]:
    """Ranks 2 to 6, from 1 to 48 MiB, with sizes that are mostly odd and addresses aligned only to an element."""
    generator = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        dtype = np.dtype(generator.choice(["uint8", "float16", "float32", "float64"]))
        rank = generator.randint(2, 6)
        shape = tuple(int(2 ** generator.uniform(1, generator.choice([3, 7, 12]))) for _ in range(rank))
        axes = tuple(generator.sample(range(rank), rank))
        name = f"{dtype} {'x'.join(map(str, shape))} to {''.join(map(str, axes))}"
        case = Case(name, dtype.name, shape, axes, dtype.itemsize * generator.randrange(1, 8, 2))
        if 1 << 20 <= case.size_bytes <= 48 << 20 and axes != tuple(range(rank)):
            cases.append(case)
    return cases


def size_cases() -> list[Case]:
    """NCHW to NHWC in float32, from 256 KiB to 1 GiB. relayout_calls.py times smaller ones."""
    shapes = {
        "256 KiB": (1, 64, 32, 32),
        "1 MiB": (1, 64, 64, 64),
        "4 MiB": (4, 64, 64, 64),
        "64 MiB": (64, 64, 64, 64),
        "1 GiB": (1024, 64, 64, 64),
    }
    return [Case(name, "float32", shape, (0, 2, 3, 1)) for name, shape in shapes.items()]
