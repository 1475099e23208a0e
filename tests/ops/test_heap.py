"""The kernels' allocator."""

from tests.ops.support import run_script


def test_memory_just_past_a_16_bit_tensor_can_be_freed(tmp_path):
    script = '''
        @ortlab.op
        def Busy(x: Float[..., "n"]) -> Float[...]: ...

        Busy.native("""#include <stdlib.h>
            KERNEL { void *volatile buffer = malloc(60 << 20); free(buffer); *out = x[0]; }""")
        Busy(np.ones((1, 1), np.float16))  # The block stays mapped, and the next mapping is below it.
        print(Busy(np.ones((4096, 10240), np.float16)).min())
    '''
    assert run_script(script, tmp_path).stdout == "1.0\n"
