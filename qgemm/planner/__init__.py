"""Chooses how a product runs. Nothing here needs a GPU or imports the DSL."""
