"""The compiler. Each stage imports only from those after it, up to `ir`.

1. `frontend.onnx` and `frontend.numpy` lower nodes or a traced function to `ir.expression`.
2. `schedule` decides which values to store and which loops to run, and builds an `ir.loop_nest`.
3. `ir.loop_printer` prints the loop nest as the source of an ordinary Python kernel.
4. `frontend.python` lowers any Python kernel to LLVM IR, and `targets` emits machine code.
"""

FUSED_DOMAIN = "ortlab.fused"  # Defined here so that checking for it imports no compiler stage.
