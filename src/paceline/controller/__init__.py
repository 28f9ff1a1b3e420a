"""The parts of a controller that all back ends share. `backend.py` states what a back end adds."""
