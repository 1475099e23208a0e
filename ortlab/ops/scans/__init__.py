"""Scans and order statistics."""
