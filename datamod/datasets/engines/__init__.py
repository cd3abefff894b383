"""Engines that run data preparation tasks: local processes, Slurm, Ray, or the ranks of a job."""
