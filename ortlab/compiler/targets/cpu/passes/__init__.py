"""Passes over LLVM IR that run between the stages of the pipeline."""
