"""Model transformations: `replace`, `extract` and `fuse`."""
