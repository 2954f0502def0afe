"""Loads a Hugging Face tokenizer.json, with equal results under `tokenizers` 0.23 and 1.x.

Version 1 separates an editable `Tokenizer` from the `CompiledTokenizer` that encodes, and takes
padding and truncation as objects. Version 0.23, which transformers requires, has one mutable class
and describes both as dicts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tokenizers

_IS_VERSION_1 = hasattr(tokenizers, "CompiledTokenizer")
_PADDING_FIELDS = ("direction", "pad_id", "pad_type_id", "pad_token", "pad_to_multiple_of")
"""Not `length`: a batch is padded to its longest text."""
_PAD_TOKENS = ("<pad>", "[PAD]", "<PAD>", "<|pad|>", "<|padding|>")
"""By precedence: MPNet pads with `<pad>`, and also has an unused `[PAD]`."""
_TRUNCATION_FIELDS = ("max_length", "strategy", "direction")
"""Not `stride`: it affects only the overflowing tokens, which are discarded. Version 1 has no such
setting, and 0.23 panics if it exceeds a reduced `max_length`."""


class Tokenizer:
    """Uses the file's padding and truncation settings; `max_length` replaces only that length."""

    def __init__(
        self, path: str, max_length: int | None = None, special_tokens: bool = True
    ) -> None:
        loaded: Any = tokenizers.Tokenizer.from_file(path)
        self._backend = loaded.compile() if _IS_VERSION_1 else loaded
        padding = _read_settings(loaded.padding, _PADDING_FIELDS) or self._find_pad_token()
        truncation = _read_settings(loaded.truncation, _TRUNCATION_FIELDS)
        if max_length is not None:
            truncation["max_length"] = max_length

        self._encode_batch: Callable[..., list[tokenizers.Encoding]]
        if _IS_VERSION_1:
            template = self._backend.encode("", padding=None, truncation=None)
            self._encode_batch = partial(
                self._backend.encode_batch,
                add_special_tokens=special_tokens,
                padding=tokenizers.Padding(**padding),
                truncation=tokenizers.Truncation(**truncation) if truncation else None,
            )
        else:
            loaded.no_padding()
            loaded.no_truncation()
            template = loaded.encode("")
            loaded.enable_padding(**padding)
            if truncation:
                loaded.enable_truncation(**truncation)
            self._encode_batch = partial(
                loaded.encode_batch_fast, add_special_tokens=special_tokens
            )

        # With such a limit, version 1 exceeds it and 0.23 does not truncate at all.
        if special_tokens and truncation and truncation["max_length"] < len(template):
            raise ValueError(
                f"max_length={truncation['max_length']} is less than the {len(template)} special "
                "tokens that the tokenizer adds to each text"
            )

    def _find_pad_token(self) -> dict[str, Any]:
        """Return it as padding settings. RoBERTa derives position ids from the pad token's id."""
        for token in _PAD_TOKENS:
            if (token_id := self.get_token_id(token)) is not None:
                return {"pad_id": token_id, "pad_token": token}
        return {}

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, truncated but not padded."""
        (encoding,) = self._encode_batch([text])
        pairs = zip(encoding.ids, encoding.attention_mask, strict=True)
        return [token_id for token_id, is_attended in pairs if is_attended]

    def encode_batch(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Return int64 arrays of shape [len(texts), padded length], by model input name."""
        encodings = self._encode_batch(texts)
        shape = len(encodings), len(encodings[0]) if encodings else 0
        rows = {
            "input_ids": [encoding.ids for encoding in encodings],
            "attention_mask": [encoding.attention_mask for encoding in encodings],
            "token_type_ids": [encoding.type_ids for encoding in encodings],
        }
        return {name: np.array(values, np.int64).reshape(shape) for name, values in rows.items()}

    def get_token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def create_stream_decoder(self, prompt_ids: list[int]) -> Callable[[int], str]:
        """Return a function from each token id after `prompt_ids` to the text that it completes.

        That text is empty while a character that spans several tokens is incomplete.
        """
        if _IS_VERSION_1:
            step = self._backend.decode_stream(prompt_ids).step
        else:
            stream_type: Any = tokenizers.decoders.DecodeStream
            step = partial(stream_type(ids=prompt_ids).step, self._backend)
        return lambda token_id: step(token_id) or ""


def _read_settings(settings: Any, fields: Sequence[str]) -> dict[str, Any]:
    if settings is None:
        return {}
    return {name: getattr(settings, name) if _IS_VERSION_1 else settings[name] for name in fields}
