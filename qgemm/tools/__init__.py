"""What the command line, the autotuner and the checks share."""
