"""The inspection's checks, one topic in each module."""
