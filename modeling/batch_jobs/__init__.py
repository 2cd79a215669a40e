"""Batch jobs: a model over every row of a data set, into a file."""
