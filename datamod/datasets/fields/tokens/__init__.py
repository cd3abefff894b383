"""Tokenizers, word vocabularies and ready (pre-tokenised) ids, for the fields text and chat."""
