"""Prints how many batches a loader with a worker gives inside joblib jobs."""

import joblib

from datamod import DataLoader


def job(method):
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context=method)
    return len(list(loader))


if __name__ == "__main__":
    print(*joblib.Parallel(2)(joblib.delayed(job)(method) for method in (None, "fork", "spawn")))
