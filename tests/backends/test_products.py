"""`gemm`, `dots` and `pack` against torch, with the tiles of every processor.

The matrices hold small whole numbers, so every order of summing gives exactly the same result.
"""

import itertools
from array import array

import pytest
import torch
import torch.nn.functional as F

from backends.harness import TARGETS, Fences, c_function, needs_posix, products, threads
from unpadded.backends.cpu.codegen import TYPES
from unpadded.backends.cpu.runtime.dots import COLUMNS, least_depth
from unpadded.backends.cpu.runtime.gemm import Product, panel_width
from unpadded.backends.cpu.runtime.pack import Packing

VARIANTS = [*((name, torch.float32) for name in TARGETS), ("avx2", torch.float64)]
UNTOUCHED = 0.5


class Routines:
    def __init__(self, name, dtype):
        self.dtype, self.size = dtype, dtype.itemsize
        self.width = panel_width(TARGETS[name], dtype.itemsize)
        element = TYPES[dtype]
        self.least_depth = least_depth(TARGETS[name], dtype.itemsize)
        self._gemm, self._dots, self._pack = (
            c_function(products(name, element), f"{kind}_{element}", 1)
            for kind in ("gemm", "dots", "pack")
        )

    def random(self, *shape):
        return torch.randint(-4, 5, shape, dtype=self.dtype)

    def panels_of(self, b):
        """What `pack` should give."""
        padded = F.pad(b, (0, -b.shape[1] % self.width))
        return padded.unflatten(1, (-1, self.width)).transpose(0, 1)

    def pack(self, b, panels):
        strides = (stride * self.size for stride in b.stride())
        record = array("q", Packing(b.data_ptr(), panels.data_ptr(), *strides, *b.shape))
        self._pack(record.buffer_info()[0])
        return panels

    def gemm(self, a, panels, c, accumulate=False, is_descending=False, team_size=1):
        """Panels that are one column wide go to `dots`."""
        (m, k), n = a.shape, c.shape[1]
        strides = (*a.stride(), panels.stride(1), panels.stride(0), c.stride(0))
        fields = (a.data_ptr(), panels.data_ptr(), c.data_ptr(), *(s * self.size for s in strides))
        team = array("q", [team_size] + [0] * 255)  # whose helpers never come
        options = (accumulate, is_descending, team.buffer_info()[0])
        record = array("q", Product(*fields, m, k, n, *options))
        (self._dots if panels.shape[2] == 1 else self._gemm)(record.buffer_info()[0])
        return c


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"{variant[0]}-{variant[1]}")
def routines(request):
    with threads(1):
        yield Routines(*request.param)


def layouts(matrix):
    """The same matrix by rows, by columns, and with a gap after every element."""
    return matrix.contiguous(), matrix.T.contiguous().T, matrix.repeat_interleave(2, 1)[:, ::2]


def assert_multiplies(routines, a, panels, b, accumulate=False, **options):
    """`c` is the middle of a larger matrix, whose border must stay as it was."""
    whole = torch.full((len(a) + 2, b.shape[1] + 2), UNTOUCHED, dtype=a.dtype)
    expected = F.pad(torch.mm(a, b) + UNTOUCHED * accumulate, (1, 1, 1, 1), value=UNTOUCHED)
    routines.gemm(a, panels, whole[1:-1, 1:-1], accumulate, **options)
    assert torch.equal(whole, expected), (a.shape, a.stride(), b.shape, accumulate, options)


def test_gemm_on_every_small_number_of_rows_and_columns(routines):
    a, width = routines.random(14, 5), routines.width
    edges = [panels * width + beyond for panels in range(2, 10) for beyond in (-1, 0, 1)]
    for n in [*range(1, width + 2), *edges]:
        b = routines.random(5, n)
        panels = routines.panels_of(b).contiguous()
        for m, accumulate in itertools.product(range(1, len(a) + 1), (False, True)):
            assert_multiplies(routines, a[:m], panels, b, accumulate, is_descending=(m + n) % 2)


def test_gemm_on_every_small_depth_and_layout(routines):
    for k, m in itertools.product([*range(1, 10), 511, 512, 513, 1025], (1, 2, 6, 7, 13)):
        b = routines.random(k, 2 * routines.width + 3)
        in_place = routines.panels_of(b)
        for a, panels in itertools.product(
            layouts(routines.random(m, k)), (in_place, in_place.contiguous())
        ):
            assert_multiplies(routines, a, panels, b, accumulate=(k + m) % 2)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_products_are_the_same_on_any_number_of_threads(routines, count):
    for m, k, n in [(1, 520, 1001), (7, 600, 333), (50, 70, 190)]:
        a, b = routines.random(m, k), routines.random(n, k).T
        wanted = routines.panels_of(b)
        with threads(count):
            panels = routines.pack(b, torch.full(wanted.shape, torch.nan, dtype=b.dtype))
            assert torch.equal(panels, wanted)
            assert_multiplies(routines, a, panels, b, True, is_descending=m % 2, team_size=count)


def test_dots_on_every_small_shape(routines):
    depths = range(routines.least_depth, 3 * routines.least_depth + 1)
    for m, k, n in itertools.product(range(1, 8), depths, range(COLUMNS, 2 * COLUMNS + 2)):
        a, columns = routines.random(m, k + 1)[:, 1:], routines.random(n, k + 3)[:, 3:]
        assert_multiplies(routines, a, columns[..., None], columns.T, is_descending=(m + n) % 2)


def test_dots_are_the_same_for_a_team(routines):
    a, columns = routines.random(5, 600), routines.random(333, 600)
    assert_multiplies(routines, a, columns[..., None], columns.T, team_size=3)


def test_dots_count_an_infinite_term_once_and_make_no_nan(routines):
    k = routines.least_depth + 1
    for at, side in itertools.product(range(k), (0, 1)):
        a, columns = operands = torch.ones(2, COLUMNS, k, dtype=routines.dtype)
        operands[side, 0, at] = torch.inf
        assert_multiplies(routines, a, columns[..., None], columns.T)


def test_pack_on_every_small_shape_and_layout(routines):
    for k, n in itertools.product(range(1, 10), range(1, 2 * routines.width + 2)):
        b = torch.arange(1, k * n + 1, dtype=routines.dtype).view(k, n)
        wanted = routines.panels_of(b)
        for source in layouts(b):
            panels = routines.pack(source, torch.full(wanted.shape, torch.nan, dtype=b.dtype))
            assert torch.equal(panels, wanted), (k, n, source.stride())


def test_what_lies_past_the_last_column_does_not_reach_the_result(routines):
    a, b = routines.random(3, 4), routines.random(4, 3)
    panels = routines.panels_of(b).contiguous()
    panels[..., 3:] = torch.nan
    assert_multiplies(routines, a, panels, b, accumulate=True)


@needs_posix
@pytest.mark.parametrize("side", ["start", "end"])
def test_products_stay_inside_their_operands(routines, side):
    sizes = itertools.product((1, 7), (1, 4, 7), (1, routines.width, 4 * routines.width + 1))
    for (m, k, n), is_transposed in itertools.product(sizes, (False, True)):
        fences = Fences(side)
        a, b, c = routines.random(m, k), routines.random(k, n), fences.copy(routines.random(m, n))
        a, b = (fences.copy(t.T).T if is_transposed else fences.copy(t) for t in (a, b))
        expected = torch.addmm(c, a, b)
        panels = routines.pack(b, fences.empty(routines.panels_of(b).shape, b.dtype))
        assert torch.equal(routines.gemm(a, panels, c, accumulate=True), expected)
        assert fences.are_intact


@needs_posix
@pytest.mark.parametrize("side", ["start", "end"])
def test_dots_stay_inside_their_operands(routines, side):
    depths = (routines.least_depth, routines.least_depth + 1)
    for m, k, n in itertools.product((1, 5), depths, (COLUMNS, COLUMNS + 1)):
        fences = Fences(side)
        a, columns, c = (fences.copy(routines.random(*s)) for s in ((m, k), (n, k), (m, n)))
        assert torch.equal(routines.gemm(a, columns[..., None], c), a @ columns.T)
        assert fences.are_intact
