"""Scheduling: from tensor expressions to a loop nest."""
