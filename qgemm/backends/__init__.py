"""One package for each architecture, and the parts that they share."""
