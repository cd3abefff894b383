"""Choosing and building the module that trains a network."""
