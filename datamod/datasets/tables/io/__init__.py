"""From a table's files to a sheet of named columns."""
