"""Float attributes, which ONNX stores as float32."""

import numpy as np
import pytest

from ortlab import Float, SignatureError


@pytest.mark.parametrize("value", [1e39, -1e300, 1e-50])
def test_a_value_outside_the_float32_range_is_rejected(op, value):
    @op
    def Shift(x: Float, *, offset: float = 0.0, offsets: list[float] = ()) -> Float:
        return x + offset + sum(offsets)

    x = np.zeros(1)
    for attributes in ({"offset": value}, {"offsets": [1.0, value]}):
        with pytest.raises(SignatureError, match="is stored as float32, in which"):
            Shift(x, **attributes)
    for representable in (np.inf, np.nan, 0.0, 1e-45, 3e38):
        np.testing.assert_equal(Shift(x, offset=representable, offsets=[]), [representable])
