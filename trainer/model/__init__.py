"""From a stock transformers model to `loss_sum = objective(batch)`, without padding or unused logits."""
