"""`torch.compile(model, backend="qgemm")`: a pass over Inductor's graphs. See docs/backend.md."""
