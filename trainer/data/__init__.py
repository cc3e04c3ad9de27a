"""From an index to micro-batches: order.py says which, reader.py reads and labels, loader.py delivers."""
