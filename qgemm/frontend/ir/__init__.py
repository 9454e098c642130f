"""The epilogue's IR: how it is traced, checked, interpreted and differentiated."""
