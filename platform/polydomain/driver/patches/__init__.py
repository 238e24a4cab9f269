"""Decide whether a job uses the patch head, and resolve its defaults."""
