"""The keys, types and defaults of every built-in option, which YAML and Python share.

This package must not import torch.
"""
