"""A kernel's configuration: everything that device code reads, and how it is derived."""
