"""Each training row's loss: worked out in a step, and kept over the run."""
