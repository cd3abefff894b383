"""The parts of `benchmarks/gpu.py`. Each imports only from those below it.

table, checks  the timed rows and their goals; the tests and train.py
measuring      timing one loader in a loop
entrants       the loaders, and the training step
setting, forks the machine and the generated data; a process for each job
"""
