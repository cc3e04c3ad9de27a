"""BERT's corruption: choose tokens to predict; show 80% as [MASK], 10% as a random token, 10% as they are."""

import numpy as np

from data_tools.records import IGNORE
from data_tools.tokenizer import TokenizerInfo
from trainer.data.randomness import Key, to_unit, words


class Masker:
    def __init__(self, tokenizer: TokenizerInfo, probability: float) -> None:
        self.probability = probability
        self.mask_id = tokenizer.special_ids["mask"]
        self.is_ordinary = np.isin(np.arange(tokenizer.size), tokenizer.all_special_ids, invert=True)
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)

    def __call__(self, ids: np.ndarray, lengths: list[int], keys: list[Key]) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels for sequences that stand end to end, each masked by its own key alone.

        A special token is never chosen, and never put in at random.
        """
        # A sequence of n tokens draws n numbers for the choice, n for the fate and n for a random token.
        sizes = np.array(lengths)
        numbers = words(keys, (3 * sizes).tolist())
        places = np.arange(len(ids)) + np.repeat(2 * (sizes.cumsum() - sizes), sizes)
        chosen = (to_unit(numbers[places]) < self.probability).nonzero()[0]
        chosen = chosen[self.is_ordinary[ids[chosen]]]
        place, size, original = places[chosen], np.repeat(sizes, sizes)[chosen], ids[chosen]
        fate, pick = to_unit(numbers[place + size]), to_unit(numbers[place + 2 * size])
        random_ids = self.ordinary_ids[(pick * len(self.ordinary_ids)).astype(np.int64)]

        inputs, labels = ids.copy(), np.full_like(ids, IGNORE)
        inputs[chosen] = np.where(fate < 0.8, self.mask_id, np.where(fate < 0.9, random_ids, original))
        labels[chosen] = original
        return inputs, labels
