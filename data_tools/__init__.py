"""Turns text files into indexed token shards. Run `python -m data_tools --help`.

Nothing here imports torch or `trainer`.
"""
