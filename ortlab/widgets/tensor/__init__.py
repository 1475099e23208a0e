"""The tensor view."""
