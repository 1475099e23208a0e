"""The profile view."""
