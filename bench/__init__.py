"""The demo and the benchmarks. They time training from the outside, by the script's own log."""
