import itertools

import pytest

from tactica.ir import index_maps, rewrite, sizes

VIEWS = {
    "windows": ((4, 6), lambda i, j: (i // 2 * 2 + j // 3, i % 2 * 3 + j % 3), (4, 6)),
    "cropped shuffle": ((7, 3), lambda i, c: ((i + 1) % 2 * 3 + c, (i + 1) // 2), (6, 5)),
    "slice": ((2, 3), lambda i, j: (i + 1, 2, j), (4, 3, 5)),
    "roll": ((5, 2), lambda i, j: (j, (i + 3) % 5), (2, 5)),
    "windows of a roll": ((12,), lambda i: ((i + 9) % 12 // 4, (i + 9) % 12 % 4), (3, 4)),
    "roll of windows": ((4, 3), lambda i, j: ((i + 4 * j + 2) % 12,), (12,)),
    "cropped windows": ((20,), lambda i: (i // 10 * 2 + i % 5 // 3, i // 5 % 2 * 3 + i % 5 % 3), (4, 6)),
    "cropped rows": ((12,), lambda i: (i // 4, (i % 4 + 1) // 3, (i % 4 + 1) % 3), (3, 2, 3)),
    "gaps": ((3, 2), lambda i, j: (4 * i + j,), (12,)),
}


def variables(name, shape):
    return tuple(sizes.index(f"{name}{axis}", extent) for axis, extent in enumerate(shape))


@pytest.mark.parametrize("name", VIEWS)
def test_the_inverse_finds_the_point_that_reads_each_element(name):
    shape, view, source = VIEWS[name]
    loop, at = variables("i", shape), variables("at", source)
    point, exists = index_maps.invert(loop, view(*loop), at)
    found = {}
    for element in itertools.product(*map(range, source)):
        here = rewrite.Rewriter(rewrite.binding(at, element))
        if here.size(exists):
            found[element] = here.sizes(point)
    assert found == {view(*one): one for one in itertools.product(*map(range, shape))}


@pytest.mark.parametrize(
    "view", [lambda i, j: (i, j // 2), lambda i, j: (i + j,), lambda i, j: (2 * i + j,), lambda i, j: (j,)]
)
def test_a_view_that_repeats_elements_has_no_inverse(view):
    loop = variables("i", (4, 4))
    assert index_maps.invert(loop, view(*loop), variables("at", [16] * len(view(*loop)))) is None
