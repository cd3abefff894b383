"""Accelerate as a host. datamod/compat/accelerate.py sends its calls to a `Handover`."""
