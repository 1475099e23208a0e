"""Replaces an op type, or each match of a subgraph, with a custom op."""
