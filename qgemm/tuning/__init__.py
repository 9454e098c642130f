"""Autotuning: times the best predicted plans on the GPU, and stores the winner."""
