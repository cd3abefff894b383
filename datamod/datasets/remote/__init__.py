"""Files at URLs: finding them, and reading them through pyarrow's file systems or fsspec."""
