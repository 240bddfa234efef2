import numpy as np
import pytest
from optimizing import CARD, ON_CARD, ops, optimized
from support import check, model, noise

import tactica
from tactica.ir import scalars

INDICES = np.random.default_rng(0).integers(-90, 90, (64, 64))


def gather(indices):
    text = "(float[64,64,90] x) => (float[64,64,64] y) "
    text += "{ all = Expand(at, shape) g = GatherElements<axis=2>(x, all) y = Transpose<perm=[0,2,1]>(g) }"
    return model(text, {"at": indices, "shape": [64, 64, 64]})


def test_indices_are_read_narrow_and_in_order():
    (op,) = ops(optimized(gather(INDICES), **CARD))
    (table,) = (load.detail for load in scalars.loads(op.body) if load.dtype.is_integer)
    assert (table.source.dtype.name, table.indices) == ("int16", op.variables[1:])
    check(gather(INDICES), {"x": noise(64, 64, 90)}, **ON_CARD)


def test_an_index_out_of_range_is_still_an_error():
    with pytest.raises(tactica.Error, match="GatherElements"):
        engine = tactica.build(gather(INDICES + 1 * (INDICES == 89)), device="cpu", simulate="sm_90")
        engine.run({"x": noise(64, 64, 90)})
