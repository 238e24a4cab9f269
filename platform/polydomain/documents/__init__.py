"""Document types as images: alignment, templates, fields and generated edits. It needs no torch."""

PATCH_SIDE = 8
"""In pixels. The patch head gives one score to each square of this side."""
