"""Geometry and vision."""
