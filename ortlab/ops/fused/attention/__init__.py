"""Scaled dot-product attention, with the layout changes around it."""
