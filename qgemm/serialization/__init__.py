"""What users store. Each format names its own keys, so the classes behind it are free to change.

See docs/compatibility.md.
"""
