"""Training data that is already tokenised, as the paper's authors publish it."""

import numpy as np


class TokenIds(str):
    """Token ids in decimal, with spaces between them and no outer special tokens. They are never tokenised again."""

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.split(), np.int32)
