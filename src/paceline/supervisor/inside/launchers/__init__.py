"""Asks Accelerate or DeepSpeed which ranks it would start. `translate.py` is the entry."""
