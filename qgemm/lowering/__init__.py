"""Where each part of a product runs on an architecture, and how a kernel finds its tensors."""
