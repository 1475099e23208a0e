"""Batched linear algebra. A kernel gets one matrix, and computes in float64."""
