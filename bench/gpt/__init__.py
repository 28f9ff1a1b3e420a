"""The realistic job of `bench.fault_cost`, for each launcher."""
