"""The readers for language models: a `corpus` of documents, and flat `token_files` of ids."""
