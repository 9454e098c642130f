"""From a plan to a running kernel: compiling, caching and launching."""
