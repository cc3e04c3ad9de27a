"""BERT's corruption: choose tokens to predict; show 80% as [MASK], 10% as a random token, 10% as they are."""

import numpy as np

from data_tools.records import IGNORE
from data_tools.tokenizer import TokenizerInfo
from trainer.data.randomness import Key, uniform


class Masker:
    def __init__(self, tokenizer: TokenizerInfo, probability: float) -> None:
        self.probability = probability
        self.mask_id = tokenizer.special_ids["mask"]
        self.is_ordinary = np.isin(np.arange(tokenizer.size), tokenizer.all_special_ids, invert=True)
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)

    def __call__(self, ids: np.ndarray, key: Key) -> tuple[np.ndarray, np.ndarray]:
        """Returns inputs and labels. A special token is never chosen, and never put in at random."""
        choice, fate, pick = uniform(key, 3 * len(ids)).reshape(3, -1)
        chosen = (choice < self.probability) & self.is_ordinary[ids]
        random_ids = self.ordinary_ids[(pick * len(self.ordinary_ids)).astype(np.int64)]
        corrupted = np.where(fate < 0.8, self.mask_id, np.where(fate < 0.9, random_ids, ids))
        return np.where(chosen, corrupted, ids), np.where(chosen, ids, IGNORE)
