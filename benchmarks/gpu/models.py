"""Seeded models in plain PyTorch, so that nothing needs downloading."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY, _POSITIONS = 30522, 512


class _Block(nn.Module):
    """As in BERT or, if `causal`, as in GPT-2."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.projections, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        bend = nn.GELU("tanh" if causal else "none")
        self.dense = nn.Sequential(nn.Linear(width, 4 * width), bend, nn.Linear(4 * width, width))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def attend(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.projections(x).split(width, 2)
        q, k, v = (
            p.view(batch, length, self.heads, width // self.heads).transpose(1, 2) for p in parts
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.mix(mixed.transpose(1, 2).reshape(batch, length, width))

    def forward(self, x: Tensor) -> Tensor:
        if self.causal:
            x = x + self.attend(self.first(x))
            return x + self.dense(self.second(x))
        x = self.first(x + self.attend(x))
        return self.second(x + self.dense(x))


class _Transformer(nn.Module):
    def __init__(self, layers: int, width: int, causal: bool = False) -> None:
        super().__init__()
        self.words = nn.Embedding(_VOCABULARY, width)
        self.places = nn.Parameter(torch.randn(_POSITIONS, width))
        self.blocks = nn.Sequential(*(_Block(width, 12, causal) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.blocks(self.words(ids) + self.places[: ids.shape[1]]))


def _convolution(given: int, made: int, side: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(given, made, side, stride, side // 2)
    nn.init.kaiming_normal_(layer.weight)
    return layer


class _Bottleneck(nn.Module):
    def __init__(self, given: int, inner: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_convolution(given, inner, 1), nn.ReLU()),
            *(_convolution(inner, inner, 3, stride), nn.ReLU()),
            nn.Conv2d(inner, 4 * inner, 1),
        )
        self.skip = (
            nn.Identity() if given == 4 * inner else _convolution(given, 4 * inner, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.skip(x))


def _resnet50() -> nn.Module:
    """With batch norm folded into the convolutions already, which favours the peers."""
    layers, given = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for inner, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            layers.append(_Bottleneck(given, inner, 2 if number == 0 and inner > 64 else 1))
            given = 4 * inner
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))


def _mlp() -> nn.Module:
    hidden = (nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(128, 10), nn.Softmax(1))


def _tokens(batch: int) -> Tensor:
    return torch.randint(_VOCABULARY, (batch, 128))


@dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    request: Callable[[int], Tensor]
    large_batch: int

    def seeded(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make().eval().requires_grad_(False)

    def export(self, module: nn.Module, path: Path) -> None:
        """By the older exporter, which needs no other package."""
        example = self.request(2)
        axes = {"x": {0: "batch"} | ({} if example.is_floating_point() else {1: "length"})}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                (example,),
                path,
                input_names=["x"],
                output_names=["y"],
                dynamic_axes=axes,
                opset_version=20,
                dynamo=False,
            )


MODELS = {
    "mlp": Model(_mlp, lambda batch: torch.randn(batch, 64), 4096),
    "minilm": Model(partial(_Transformer, 6, 384), _tokens, 32),
    "bert-base": Model(partial(_Transformer, 12, 768), _tokens, 32),
    "resnet50": Model(_resnet50, lambda batch: torch.randn(batch, 3, 224, 224), 32),
    "gpt2": Model(partial(_Transformer, 12, 768, causal=True), _tokens, 16),
}
