"""Notebook widgets, with text and matplotlib representations for static output."""
