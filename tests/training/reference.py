"""Independent answers: transformers' own loss on padded rows, and attention by its formula."""

import torch
from transformers import AutoModelForMaskedLM


def padded(records, pad=0):
    longest = max(len(record["input_ids"]) for record in records)

    def rows(values, filling):
        return torch.tensor([[*row, *[filling] * (longest - len(row))] for row in values])

    return {
        "input_ids": rows([record["input_ids"] for record in records], pad),
        "attention_mask": rows([[1] * len(record["input_ids"]) for record in records], 0),
        "token_type_ids": rows([record["token_type_ids"] for record in records], 0),
        "labels": rows([record["mlm_labels"] for record in records], -100),
    }


def gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def loss_and_gradients(folder, records):
    model = AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager")
    loss = model(**padded(records)).loss
    loss.backward()
    return loss.item(), gradients(model)


def relative_error(actual, expected):
    """Over all tensors at once, as a share of the norm of all that were expected."""
    assert actual.keys() == expected.keys()
    difference = torch.cat([(actual[name].cpu() - expected[name].cpu()).flatten() for name in expected])
    return (
        difference.norm() / torch.cat([value.cpu().flatten() for value in expected.values()]).norm()
    ).item()


def attention(query, key, value, lengths, causal, window, scale):
    """All are (tokens, heads, head size). Query head h looks at key head h // (query heads / key heads)."""
    heads = torch.arange(query.shape[1], device=query.device) // (query.shape[1] // key.shape[1])
    key, value = key[:, heads], value[:, heads]
    sequence = torch.repeat_interleave(torch.tensor(lengths)).to(query.device)
    i, j = torch.meshgrid(*[torch.arange(len(query), device=query.device)] * 2, indexing="ij")
    allowed = (
        (sequence[i] == sequence[j]) & ((j <= i) | (not causal)) & ((i - j).abs() < (window or len(query)))
    )
    scores = torch.einsum("ihd,jhd->hij", query, key) * scale
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), value)
