"""Makes a job run the code that it was submitted with. See also `inside/startup`."""
