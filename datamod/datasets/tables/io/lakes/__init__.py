"""Folders that Spark, Hive, Delta Lake and their like have written."""
