"""Heatmaps and regions that show where an image has evidence for a class."""
