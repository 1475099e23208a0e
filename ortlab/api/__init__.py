"""The public functions and classes: thin facades over the lower layers."""
