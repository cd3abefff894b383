"""Accelerate support. datamod/compat/accelerate.py redirects its calls to a `Handover`."""
