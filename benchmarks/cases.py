"""What is measured: each case is a model with inputs of one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from benchmarks.zoo import inputs
from benchmarks.zoo.inputs import Inputs
from benchmarks.zoo.store import Model

TOLERANCE = 1e-4
"""The greatest relative error that counts as right."""
ROUNDED_TOLERANCE = 2e-1
"""Dynamic quantisation rounds activations to 8 bits, so a difference in the last bit of one can
move it a whole step, and later layers spread that: changing the last bits of minilm-int8's float
weights moves ONNX Runtime's own answer by up to 0.11."""


class Kind(Enum):
    """Which geometric means a case counts in."""

    NETWORK = auto()
    MICRO = auto()
    QUANTISED = auto()


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    inputs: Callable[[], Inputs]
    kind: Kind = Kind.NETWORK

    @property
    def tolerance(self) -> float:
        return ROUNDED_TOLERANCE if self.kind is Kind.QUANTISED else TOLERANCE


def _case(
    model: Model, make: Callable[..., Inputs], *sizes: int, kind: Kind = Kind.NETWORK
) -> Case:
    return Case(f"{model.name}-{'x'.join(map(str, sizes))}", model, partial(make, *sizes), kind)


_MINILM = Model("minilm", "published:minilm")
_RESNET50 = Model("resnet50", "pretrained:resnet50")
_MLP = Model("mlp", "handmade:mlp")
_RESNET18 = Model("resnet18", "seeded:resnet18")
_MOBILENET = Model("mobilenetv2", "seeded:mobilenetv2")
_DISTILGPT2 = Model("distilgpt2", "pretrained:distilgpt2")
_FOREST = Model("forest", "trees:forest")

SUITE = (
    _case(_MLP, inputs.rows, 1, 64, kind=Kind.MICRO),
    _case(Model("chain", "handmade:chain"), inputs.rows, 4096, 1024, kind=Kind.MICRO),
    _case(_MINILM, inputs.bert_tokens, 1, 16),
    _case(_MINILM, inputs.bert_tokens, 1, 128),
    _case(_MINILM, inputs.bert_tokens, 16, 128),
    _case(_RESNET18, inputs.images, 1),
    _case(_RESNET50, inputs.images, 1),
    _case(_RESNET50, inputs.images, 8),
    _case(_MOBILENET, inputs.images, 1),
    _case(Model("dinov2", "pretrained:dinov2"), inputs.images, 1),
    _case(_DISTILGPT2, inputs.gpt2_tokens, 1, 64),
    _case(Model("whisper-encoder", "pretrained:whisper_encoder"), inputs.spectrograms, 1),
    _case(
        Model("minilm-int8", "published:minilm_int8"),
        inputs.bert_tokens,
        1,
        128,
        kind=Kind.QUANTISED,
    ),
)

WIDE = (
    _case(Model("bert-base", "pretrained:bert_base"), inputs.bert_tokens, 1, 128),
    _case(Model("vit", "pretrained:vit"), inputs.images, 1),
    _case(Model("detr", "pretrained:detr"), inputs.images, 1, inputs.DETR_SIDE),
    _case(Model("wav2vec2", "pretrained:wav2vec2"), inputs.waveforms, 1, 48_000),
    _case(Model("unet", "seeded:unet"), inputs.images, 1, inputs.UNET_SIDE),
    _case(Model("lstm", "seeded:lstm"), inputs.frames, 1, inputs.FRAMES),
    _case(Model("recommender", "seeded:recommender"), inputs.impressions, 256),
    _case(Model("llama-block", "seeded:llama_block"), inputs.llama_tokens, 1, 128),
    _case(Model("distilgpt2-step", "pretrained:distilgpt2_step"), inputs.gpt2_step, 1, 127),
    _case(Model("piper", "published:piper"), inputs.phonemes, 30),
    _case(_FOREST, inputs.records, 1),
    _case(_FOREST, inputs.records, 1000),
    _case(Model("boosted-trees", "trees:boosted_trees"), inputs.records, 1000),
    _case(Model("resnet50-qdq", "quantised:resnet50"), inputs.images, 1, kind=Kind.QUANTISED),
    _case(Model("mobilenetv2-qdq", "quantised:mobilenetv2"), inputs.images, 1, kind=Kind.QUANTISED),
)

ODD = (
    _case(_MLP, inputs.rows, 7, 64, kind=Kind.MICRO),
    _case(_MINILM, inputs.bert_tokens, 1, 13),
    _case(_MINILM, inputs.bert_tokens, 3, 77),
    _case(_RESNET18, inputs.images, 3),
    _case(_MOBILENET, inputs.images, 3),
    _case(_DISTILGPT2, inputs.gpt2_tokens, 1, 37),
)
"""Shapes that fill no tile, for the generic variant against the specialised one."""

SETS = {"suite": SUITE, "wide": WIDE, "odd": ODD}
CASES = {case.name: case for case in SUITE + WIDE + ODD}


def select(names: list[str] | None, set_name: str) -> list[Case]:
    """The cases called `names`, where a model's name stands for all its cases; or a whole set."""
    if not names:
        return list(SETS[set_name])
    chosen = []
    for name in names:
        matches = [case for case in CASES.values() if name in (case.name, case.model.name)]
        if not matches:
            raise SystemExit(f"No case or model is called {name!r}. Cases: {', '.join(CASES)}")
        chosen += matches
    return chosen
