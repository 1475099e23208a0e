"""Loop groups with index maps, or with reductions over axes other than the last."""
