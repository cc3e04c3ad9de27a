"""From a stock transformers model to `sums = objective(batch)`, without padding or unused logits.

Start at objective.py. Only the folder hf/ knows how transformers' models are built.
"""
