"""`extract`: generates the source of an op from a region of a model."""
