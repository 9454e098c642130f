"""What users store. Each format names its own keys, apart from the classes behind it.

See docs/compatibility.md.
"""
