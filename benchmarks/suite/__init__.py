"""The parts of `benchmarks/loaders.py`.

workloads, photos      the data of each row, and its goal
contenders, peers      who runs on it, with which settings
limits                 bare loops that do only the unavoidable work
checks                 that all give equivalent batches
timing, throughput     how a row is measured
startup, fit, memory   the rows that measure something else
jobs, hosts            a process for each row, and for each contender in it
results, report, chart the figures, as data, text and a picture
"""
