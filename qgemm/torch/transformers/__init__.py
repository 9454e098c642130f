"""Hugging Face's decoders on qgemm's products. See docs/transformers.md.

Nothing here imports transformers or PEFT: their classes are known by name.
"""
