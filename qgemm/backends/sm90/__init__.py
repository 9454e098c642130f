"""Hopper: its legal plans, and the WGMMA mainloop."""
