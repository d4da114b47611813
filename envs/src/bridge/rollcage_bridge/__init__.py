"""The Python side of the `python` and `agent` types, and of the libraries."""
