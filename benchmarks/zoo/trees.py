"""Tree ensembles that scikit-learn fits to seeded data."""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier

from benchmarks.zoo import inputs


def _data() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    x = rng.standard_normal((4000, inputs.TREE_FEATURES), np.float32)
    return x, np.sin(x @ rng.normal(0, 0.3, inputs.TREE_FEATURES)) + x[:, 0] * x[:, 1]


def _save(model: object, x: np.ndarray, path: Path, **options: bool) -> None:
    converted = to_onnx(model, x[:1], options=options or None)
    path.write_bytes(converted.SerializeToString())


def forest(path: Path) -> None:
    """A hundred trees of depth 12, for three classes."""
    x, y = _data()
    model = RandomForestClassifier(max_depth=12, random_state=0)
    _save(model.fit(x, np.digitize(y, (-0.5, 0.5))), x, path, zipmap=False)


def boosted_trees(path: Path) -> None:
    x, y = _data()
    _save(GradientBoostingRegressor(max_depth=5, random_state=0).fit(x, y), x, path)
