"""The parts of `benchmarks/loaders.py`. Each imports only from those below it.

rows/          how each kind of row is measured
isolated, jobs a process for each contender, and for each row
contenders/    who runs, with which settings
checks, timing that all give equivalent batches, and that the others are quiet
workloads/     the data of each row, its goal and its limit
figures/       the results, as data, text and a picture

on_gpu/ has the parts of `benchmarks/gpu.py`.
"""
