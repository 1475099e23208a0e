"""NumPy's conversion functions in a reference that is compiled."""

import numpy as np
import pytest

import ortlab
from ortlab import Float


@pytest.mark.parametrize("convert", [np.array, np.asarray, np.ascontiguousarray])
def test_array_conversion_compiles(convert):
    @ortlab.op
    def Converted(x: Float[..., "n"]) -> Float[..., "n"]:
        return 2 * convert(x)

    Converted.compile()
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(Converted(x), 2 * x)
