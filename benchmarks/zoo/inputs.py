"""Seeded inputs with the ranges and structure of real ones. Equal arguments give equal arrays."""

import numpy as np

Inputs = dict[str, np.ndarray]

DETR_SIDE = 480
UNET_SIDE = 128
FRAMES = 100
FRAME_WIDTH = 80
DENSE_FEATURES = 13
TABLES = 26
TABLE_ROWS = 20_000
LLAMA_VOCABULARY = 4096
TREE_FEATURES = 30


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _ids(count: int, *shape: int) -> np.ndarray:
    """Ids below `count` that follow Zipf's law, as words and products do."""
    return (count ** np.random.default_rng(0).random(shape)).astype(np.int64) - 1


def _smooth(*shape: int) -> np.ndarray:
    """Unit-variance noise that falls off as 1/f over the last two axes, as a photo does."""
    frequency = np.hypot(np.fft.fftfreq(shape[-2])[:, None], np.fft.rfftfreq(shape[-1]))
    frequency[0, 0] = frequency[0, 1]
    field = np.fft.irfft2(np.fft.rfft2(_normal(*shape)) / frequency, shape[-2:])
    scaled: np.ndarray = (field / field.std()).astype(np.float32, order="C")
    return scaled


def rows(batch: int, width: int) -> Inputs:
    return {"x": _normal(batch, width)}


def records(batch: int) -> Inputs:
    return {"X": _normal(batch, TREE_FEATURES)}


def images(batch: int, side: int = 224) -> Inputs:
    """Pictures in the range that ImageNet's normalisation leaves."""
    return {"pixel_values": _smooth(batch, 3, side, side).clip(-2.1, 2.6)}


def bert_tokens(batch: int, length: int) -> Inputs:
    """Sentences between [CLS] and [SEP]. The first fills its row; the others are padded."""
    start, end, first_word, vocabulary = 101, 102, 1996, 30_522
    lengths = np.random.default_rng(0).integers(length // 2 + 1, length, batch, endpoint=True)
    lengths[0] = length
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = (first_word + _ids(vocabulary - first_word, batch, length)) * mask
    ids[np.arange(batch), lengths - 1] = end
    ids[:, 0] = start
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def gpt2_tokens(batch: int, length: int) -> Inputs:
    first_word, vocabulary = 256, 50_257
    return {"input_ids": first_word + _ids(vocabulary - first_word, batch, length)}


def gpt2_step(batch: int, past: int) -> Inputs:
    """One new token, and distilgpt2's keys and values for the `past` ones before it."""
    names = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    cache = {name: _normal(batch, 12, past, 64, seed=seed) for seed, name in enumerate(names)}
    return gpt2_tokens(batch, 1) | cache


def llama_tokens(batch: int, length: int) -> Inputs:
    return {"input_ids": _ids(LLAMA_VOCABULARY, batch, length)}


def spectrograms(batch: int) -> Inputs:
    """Thirty seconds of Whisper's log-mel features."""
    return {"input_features": (0.4 * _smooth(batch, 80, 3000)).clip(-0.7, 1.3)}


def waveforms(batch: int, samples: int) -> Inputs:
    """A voiced sound of gliding pitch, with noise, at 16 kHz."""
    seconds = np.arange(samples) / 16_000
    phase = 2 * np.pi * (140 * seconds + 4 * np.sin(9 * seconds))
    voice = np.sum([np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)], axis=0)
    sound = voice * np.sin(12 * seconds) ** 2 + 0.05 * _normal(batch, samples)
    return {"input_values": (sound / sound.std()).astype(np.float32)}


def frames(batch: int, length: int) -> Inputs:
    return {"frames": _smooth(batch, length, FRAME_WIDTH)}


def impressions(batch: int) -> Inputs:
    return {"dense": _normal(batch, DENSE_FEATURES), "categories": _ids(TABLE_ROWS, batch, TABLES)}


def phonemes(count: int) -> Inputs:
    """A Piper utterance, with both noise scales at zero so that every engine says the same."""
    start, end, first_letter, letters = 1, 2, 14, 25
    ids = np.zeros((1, 2 * count + 3), np.int64)  # a pad, id 0, follows every phoneme
    ids[0, ::2] = [start, *(first_letter + _ids(letters, count)), end]
    return {
        "input": ids,
        "input_lengths": np.array([ids.shape[1]], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }
