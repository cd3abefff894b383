"""Tokenizers, words and ready ids, which the fields text and chat share."""
