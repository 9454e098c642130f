"""RTX Blackwell: its legal plans, and the warp-MMA mainloop."""
