"""MatMul and Gemm with constant weights, and the elementwise nodes that follow."""
