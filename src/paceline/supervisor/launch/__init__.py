"""Turns a replica's command into ranks, also where it calls torchrun or another launcher."""
