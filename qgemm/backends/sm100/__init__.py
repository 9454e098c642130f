"""Data-centre Blackwell: its legal plans, and the tcgen05 pipeline."""
