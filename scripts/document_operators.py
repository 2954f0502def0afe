"""Prints docs/operators.md from the table of importers."""

import textwrap

import onnx

from app.compiler.dtypes import NATIVE
from app.compiler.importer.nodes import may_be_native
from app.compiler.importer.registry import EXTENSIONS, NEWEST_OPSET, OPERATORS

PAGE = """\
# Operators

Every operator of opsets 7 to {newest} runs. Most compile to native code. The others run on the
[host engine](host-engine.md), which is ONNX Runtime with its optimiser off, or NumPy where that has
no correct kernel. A graph's summary lists each host node with the reason. A host node costs time,
since it ends a [slice](dynamic-shapes.md), and its graph is not batched.

{types}
It computes the 16-bit floats in float32 and keeps float32 between nodes; an explicit `Cast` still
rounds. A node with any other type (strings, 8-bit and smaller floats, 4-bit and smaller integers)
goes to the host engine.

This page is the output of `python scripts/document_operators.py`.

## Native

{native}

These are native with an exception:

| Operator | On the host engine if |
|---|---|
{limited}

An `If` is decided for each request, and the branch that it takes compiles like the rest of the
graph. The body of a `Loop` or `Scan` compiles to native code too. If it runs no iteration, its scan
outputs have the other sizes that the body declares, or else those that the first iteration would
give. A size that depends on computed data is then 0, and an `If` in the body counts as one of its
branches.

## Native through their definition

ONNX defines these as functions of other operators, and Graphkiln compiles the definition. One that
holds a host operator, a `Loop` or a `Scan` goes to the host engine as a whole. The definition of
`Attention` compiles to the fused attention kernel.

{defined}

## ONNX Runtime's extensions

These come from its optimisers, and are native in their usual forms:

{extensions}

Other forms, such as a causal `Attention` or one with a cache, run on the host engine.
`LayerNormalization` and `SimplifiedLayerNormalization` give the type of their scale. As in ONNX
Runtime, `Attention` ignores a mask of shape `[batch, 1]`, whose one value covers all keys.

## Edge cases

- A negative index or length fails the run, as one that is too large does, in RotaryEmbedding,
  GroupedMatMul, NegativeLogLikelihoodLoss, SoftmaxCrossEntropyLoss, MaxUnpool, ReverseSequence,
  TensorScatter and EmbedLayerNormalization. `ignore_index` may have any value.
- TopK ranks NaN above infinity, and keeps equal values in order. ArgMax, ArgMin and Hardmax take
  NaN as the extreme of its row.
- Resize and Upsample follow ONNX Runtime: a float32 coordinate within 1e-6 of halfway between two
  pixels is a tie, and scales that leave the whole shape unchanged copy the input. A nearest
  GridSample rounds a coordinate to even before it reflects it.
- ReduceL2, LpNormalization, LpPool, GlobalLpPool and MeanVarianceNormalization compute in float64,
  so the squares of float32 values neither overflow nor underflow.
- ReduceMean and Shrink of integers round the exact result toward zero. An integer sum or product
  that does not fit its type wraps around, where ONNX Runtime's reductions saturate.

## Tree ensembles

`TreeEnsembleRegressor` and `TreeEnsembleClassifier` are native for float32 inputs and integer
labels, if their branches compare by order and their trees are summed or averaged.

## Host

{host}

The other operators of `ai.onnx.ml` and `com.microsoft` run there too.

From opset 13 on, two uses of a sequence in the main graph need no host node: `SequenceAt` with a
constant position after `SplitToSequence`, which is how PyTorch exports `split` and `unbind`, and
`ConcatFromSequence` after `SequenceConstruct`.
"""


def listed(names: list[str]) -> str:
    return textwrap.fill(", ".join(names), 100)


def page() -> str:
    schemas = (s for s in onnx.defs.get_all_schemas() if not s.domain)
    names = sorted({s.name for s in schemas} - {"If", "Loop", "Scan"})
    others = [name for name in names if name not in OPERATORS]
    defined = [n for n in others if may_be_native(onnx.NodeProto(op_type=n), NEWEST_OPSET)]
    exceptions = {name: OPERATORS[name].unless for name in names if name in OPERATORS}
    return PAGE.format(
        newest=NEWEST_OPSET,
        types=textwrap.fill(f"Native code handles {', '.join(NATIVE)}.", 100),
        native=listed([name for name, unless in exceptions.items() if not unless]),
        limited="\n".join(
            f"| {name} | {unless} |" for name, unless in exceptions.items() if unless
        ),
        extensions=listed(sorted(name for domain, name in EXTENSIONS if domain != "ai.onnx.ml")),
        defined=listed(defined),
        host=listed([name for name in others if name not in defined]),
    )


if __name__ == "__main__":
    print(page(), end="")
