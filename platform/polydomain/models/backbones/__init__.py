"""Backbones as lists of stages, so that branches can start after any of them."""
