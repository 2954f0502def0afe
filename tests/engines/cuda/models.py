"""Small models that between them need every generator."""

import numpy as np

from tests.oracle import normal, parse


def transformer(width=32, heads=2):
    """An embedding and one encoder layer, and a request for a batch and a length."""
    square = {
        name: normal(width, width, seed=ord(name[1])) / 6 for name in ("wq", "wk", "wv", "wo")
    }
    model = parse(
        """g (int64[b, n] ids, bool[b, 1, 1, n] mask) => (y) {
            words = Gather(table, ids)
            x = LayerNormalization(words, gain, bias)
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            qs = Reshape(q, split)
            ks = Reshape(k, split)
            vs = Reshape(v, split)
            qt = Transpose<perm = [0, 2, 1, 3]>(qs)
            kt = Transpose<perm = [0, 2, 3, 1]>(ks)
            vt = Transpose<perm = [0, 2, 1, 3]>(vs)
            products = MatMul(qt, kt)
            scores = Where(mask, products, hidden)
            weights = Softmax(scores)
            mixed = MatMul(weights, vt)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Reshape(back, whole)
            out = MatMul(joined, wo)
            sum = Add(out, x)
            up = MatMul(sum, wide)
            bent = Gelu(up)
            down = MatMul(bent, narrow)
            y = Add(down, sum)
        }""",
        **square,
        table=normal(50, width),
        gain=normal(width),
        bias=normal(width, seed=1),
        wide=normal(width, 3 * width) / 6,
        narrow=normal(3 * width, width) / 10,
        split=np.array([0, 0, heads, -1]),
        whole=np.array([0, 0, width]),
        hidden=np.float32(-1e9),
    )

    def request(batch, length):
        ids = np.random.default_rng(length).integers(0, 50, (batch, length))
        return {"ids": ids, "mask": normal(batch, 1, 1, length) < 1}

    return model, request


def cnn():
    """A stem, a pool, a residual block, a depthwise and a grouped layer, and a head."""
    model = parse(
        """g (float[n, 3, h, w] x) => (y) {
            a = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(x, stem)
            r = Relu(a)
            p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
            c = Conv<pads = [1, 1, 1, 1]>(p, block, bias)
            s = Add(c, p)
            d = Conv<group = 16, pads = [1, 1, 1, 1]>(s, depthwise)
            g = Conv<group = 2, dilations = [2, 1], pads = [2, 0, 1, 1]>(d, grouped)
            m = GlobalAveragePool(g)
            f = Flatten(m)
            y = Gemm<transB = 1>(f, head)
        }""",
        stem=normal(16, 3, 5, 5) / 8,
        block=normal(16, 16, 3, 3) / 12,
        bias=normal(16),
        depthwise=normal(16, 1, 3, 3) / 3,
        grouped=normal(12, 8, 2, 2) / 5,
        head=normal(10, 12),
    )
    return model, lambda batch, side: {"x": normal(batch, 3, side, side + 3)}
