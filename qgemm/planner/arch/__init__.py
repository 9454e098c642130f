"""Each architecture's legal plans."""
