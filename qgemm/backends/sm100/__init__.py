"""Data-centre Blackwell: the tcgen05 pipeline."""
