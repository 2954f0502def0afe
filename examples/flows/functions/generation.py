"""Generates text by invoking a decoder in a loop, and streams it a token at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from app.text.tokenization import Tokenizer


class Greedy:
    """The decoder takes `input_ids` [1, length] and gives `logits` [1, any, vocabulary]."""

    def __init__(self, tokenizer: str, max_tokens: int, stop: str) -> None:
        self._tokenizer = Tokenizer(tokenizer)
        self._max_tokens = max_tokens
        self._stop = self._tokenizer.get_token_id(stop)

    def __call__(self, prompt: np.ndarray, context: Any) -> Iterator[dict[str, Any]]:
        tokens = self._tokenizer.encode(prompt.item())
        if not tokens:
            raise ValueError("the prompt is empty")
        decode_token = self._tokenizer.create_stream_decoder(tokens)
        for _ in range(self._max_tokens):
            logits = context.invoke("decoder", input_ids=np.array([tokens]))["logits"]
            token = int(logits[0, -1].argmax())
            if token == self._stop:
                return
            tokens.append(token)
            yield {"token": [token], "text": [decode_token(token)]}
