"""From a spec and tensors to a checked problem. Nothing here imports the DSL."""
