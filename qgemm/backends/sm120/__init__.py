"""RTX Blackwell: the warp-MMA mainloop."""
