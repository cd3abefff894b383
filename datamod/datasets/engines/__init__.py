"""What runs the tasks of `datasets.tasks`: local processes, Slurm, Ray, or the ranks of a job."""
