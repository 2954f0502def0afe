"""Well-known architectures with seeded weights."""

from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.zoo import inputs
from benchmarks.zoo.export import BATCH_AND_LENGTH, export, export_fields

_LEAST_SPREAD = 0.05
"""How far two images' logits must be apart, relative to their size."""


def resnet18(path: Path) -> None:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    _export_classifier(transformers.ResNetForImageClassification, config, path)


def mobilenetv2(path: Path) -> None:
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(tf_padding=False)
    _export_classifier(transformers.MobileNetV2ForImageClassification, config, path)


def _export_classifier(
    architecture: type[transformers.PreTrainedModel],
    config: transformers.PreTrainedConfig,
    path: Path,
) -> None:
    """Gives batch norm the statistics of real activations, without which the signal dies out."""
    config.num_labels = 1000
    model: nn.Module = architecture(config)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.normal_(layer.bias, 0.3, 0.2)
    with torch.no_grad():
        images = torch.from_numpy(inputs.images(10)["pixel_values"])
        model.train()(images[2:])
        first, second = model.eval()(images[:2]).logits
    if not (first - second).norm() > _LEAST_SPREAD * first.norm():
        raise RuntimeError(f"{config.model_type} gives nearly the same logits for every image")
    export_fields(model, path, inputs.images(2), ["logits"])


def _double_convolution(channels_in: int, channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels, 3, padding=1),
        nn.GroupNorm(8, channels),
        nn.SiLU(),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.GroupNorm(8, channels),
        nn.SiLU(),
    )


class _UNet(nn.Module):
    """Four levels, which go up by transposed convolution, nearest and bilinear resize."""

    def __init__(self) -> None:
        super().__init__()
        down = [(3, 32), (32, 64), (64, 128), (128, 256)]
        up = [(256, 128), (128 + 64, 64), (64 + 32, 32)]
        self.down = nn.ModuleList(_double_convolution(*channels) for channels in down)
        self.up = nn.ModuleList(_double_convolution(*channels) for channels in up)
        self.enlarge = nn.ModuleList(
            [
                nn.ConvTranspose2d(256, 128, 2, stride=2),
                nn.Upsample(scale_factor=2, mode="nearest"),
                nn.Upsample(scale_factor=2, mode="bilinear"),
            ]
        )
        self.head = nn.Conv2d(32, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], 1))
        logits: Tensor = self.head(x)
        return logits


def unet(path: Path) -> None:
    torch.manual_seed(0)
    export(_UNet(), path, inputs.images(2, inputs.UNET_SIDE), ["logits"])


class _Tagger(nn.Module):
    """Two bidirectional LSTM layers that label each frame."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs.FRAME_WIDTH, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 32)

    def forward(self, frames: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(frames)[0])
        return logits


def lstm(path: Path) -> None:
    torch.manual_seed(0)
    # The length is fixed because the exporter writes the example's into the output's shape.
    export(_Tagger(), path, inputs.frames(2, inputs.FRAMES), ["logits"])


class _Recommender(nn.Module):
    """DLRM: embedding tables and dense features, their pairwise products, then an MLP."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding(inputs.TABLE_ROWS, width) for _ in range(inputs.TABLES)
        )
        self.bottom = nn.Sequential(
            nn.Linear(inputs.DENSE_FEATURES, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU()
        )
        self.pairs = nn.Buffer(torch.triu_indices(inputs.TABLES + 1, inputs.TABLES + 1, 1))
        self.top = nn.Sequential(
            nn.Linear(width + self.pairs.shape[1], 512),
            nn.ReLU(),
            nn.Linear(512, 256),
            nn.ReLU(),
            nn.Linear(256, 1),
        )

    def forward(self, dense: Tensor, categories: Tensor) -> Tensor:
        own = self.bottom(dense)
        rows = [table(categories[:, column]) for column, table in enumerate(self.tables)]
        features = torch.stack([own, *rows], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return torch.sigmoid(self.top(torch.cat([own, products], 1)))


def recommender(path: Path) -> None:
    torch.manual_seed(0)
    export(_Recommender(), path, inputs.impressions(2), ["probability"])


def llama_block(path: Path) -> None:
    """One layer with RMS norm, rotary embedding, grouped attention and a gated MLP."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=inputs.LLAMA_VOCABULARY,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=1,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaModel(config)
    export_fields(model, path, inputs.llama_tokens(2, 16), ["last_hidden_state"], BATCH_AND_LENGTH)
