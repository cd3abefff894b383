"""The kinds of field in dataset.fields. Each makes a value of the samples from some columns."""
