import locale

import numpy as np
import pytest
from onnx import numpy_helper

from app.errors import RunError
from tests.engines.host.running import run_on_host, run_single_node
from tests.oracle import parse
from tests.small_models import text_model


def run_normalizer(texts, **attributes):
    return run_single_node("StringNormalizer", np.array(texts, object), **attributes).tolist()


def test_a_served_normalizer_keeps_accents_and_empty_strings(graph):
    node = 'y = StringNormalizer<case_change_action = "LOWER">(x)'
    graph.add(text_model(f"g (string[N] x) => (string[N] y) {{ {node} }}"))
    assert graph.run(x=["Crème", "", "Мой"])["y"] == ["crème", "", "мой"]


@pytest.mark.parametrize(
    ("text", "action", "locale_name", "expected"),
    [
        ("Crème Brûlée", "NONE", "en_US", "Crème Brûlée"),
        ("Ёжик ﬁ²", "LOWER", "", "ёжик ﬁ²"),
        ("ёжик é", "UPPER", "xx_YY.UTF-8", "ЁЖИК É"),
        ("straße ᾳ", "UPPER", "de_DE", "STRAßE ᾼ"),
        ("ΛΟΓΟΣ İI", "LOWER", "en_US", "λογοσ ii"),
        ("İI", "LOWER", "tr_TR.UTF-8", "i\u0131"),
        ("i\u0131", "UPPER", "tr-TR", "İI"),
    ],
)
def test_case_maps_one_character_to_one(text, action, locale_name, expected):
    process_locale = locale.setlocale(locale.LC_ALL)
    assert run_normalizer([text], case_change_action=action, locale=locale_name) == [expected]
    assert locale.setlocale(locale.LC_ALL) == process_locale


@pytest.mark.parametrize(
    ("is_case_sensitive", "action", "expected"),
    [
        (0, "NONE", ["", "ete", "un Été"]),
        (0, "UPPER", ["", "ETE", "UN ÉTÉ"]),
        (1, "NONE", ["été", "", "ete", "un Été"]),
        (1, "LOWER", ["été", "", "ete", "un été"]),
    ],
)
def test_stop_words_match_whole_elements(is_case_sensitive, action, expected):
    options = {"is_case_sensitive": is_case_sensitive, "case_change_action": action}
    texts = ["Été", "été", "", "ete", "un Été"]
    assert run_normalizer(texts, stopwords=["Été"], **options) == expected
    assert run_normalizer([texts], stopwords=["Été"], **options) == [expected]


def test_dropping_every_element_leaves_one_empty_string():
    assert run_normalizer(["a", "A"], stopwords=["a"]) == [""]
    assert run_normalizer([["a", "A"]], stopwords=["a"]) == [[""]]


def test_a_matrix_of_several_rows_is_refused():
    with pytest.raises(RunError, match=r"shape \[2, 1\]; expected \[C\] or \[1, C\]"):
        run_normalizer([["a"], ["b"]])


@pytest.mark.parametrize(
    "body",
    [
        """y = If(c) <then_branch = t () => (string[N] p) { p = LOWERED(x) },
                      else_branch = e () => (string[N] q) { q = Identity(x) }> }""",
        """y = local.Lower(x) }
        <domain: "local", opset_import: ["" : 21]>
        Lower (p) => (q) { q = LOWERED(p) }""",
    ],
)
def test_a_normalizer_in_a_subgraph_or_function_keeps_accents(body):
    model = parse(
        '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'
        "g (bool c, string[N] x) => (string[N] y) {"
        + body.replace("LOWERED", 'StringNormalizer<case_change_action = "LOWER">')
    )
    inputs = {"c": np.array(True), "x": np.array(["Crème", ""], object)}
    assert run_on_host(model, inputs)["y"].tolist() == ["crème", ""]


def test_label_encoder_matches_nan_keys_and_keeps_the_value_type():
    tensors = {
        "keys_tensor": np.array([1.5, np.nan]),
        "values_tensor": np.int16([7, 8]),
        "default_tensor": np.int16([-3]),
    }
    attributes = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    x = np.array([np.nan, 2, 1.5])
    labels = run_single_node("LabelEncoder", x, domain="ai.onnx.ml", opset=4, **attributes)
    assert (labels.dtype, labels.tolist()) == (np.int16, [8, -3, 7])
