"""A setting is read as its author meant it, or refused."""

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from api.cli import main
from app.settings import Settings, find_misspelled_variables


def read_setting(monkeypatch, name, text):
    monkeypatch.setenv(f"GRAPHKILN_{name.upper()}", text)
    return getattr(Settings(), name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("max_upload_bytes", "1024MiB", 2**30),
        ("max_upload_bytes", " 1.5 gb ", 1_500_000_000),
        ("max_upload_bytes", "512M", 512_000_000),
        ("max_upload_bytes", "1_000", 1000),
        ("max_upload_bytes", "64B", 64),
        ("max_nodes", "500000", 500_000),
        ("drain_seconds", "30.0", 30),
        ("max_run_seconds", "1e3", 1000),
        ("allowed_hosts", "a.test:8443, [::1] fe80::1,*", ("a.test:8443", "[::1]", "fe80::1", "*")),
        ("default_options", '{"batching": false}', {"batching": False}),
    ],
)
def test_well_formed_value_is_read(monkeypatch, name, text, expected):
    assert read_setting(monkeypatch, name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("max_upload_bytes", "1,024MiB"),
        ("cache_bytes", "1,5GB"),
        ("cache_bytes", "1 GiB 512 MiB"),
        ("cache_bytes", "1.000"),
        ("cache_bytes", "1.5B"),
        ("memory_budget_bytes", "50%"),
        ("max_run_bytes", "4*1024"),
        ("max_nodes", "500.000"),
        ("max_image_pixels", "4.000"),
        ("port", "8.000"),
        ("max_run_seconds", "nan"),
        ("allowed_hosts", "https://a.test"),
        ("allowed_hosts", "*.a.test"),
        ("allowed_hosts", "a.test;b.test"),
        ("run_tokens", '["a", "b"]'),
        ("default_options", '{"precision": "strict", "precision": "bf16"}'),
    ],
)
def test_value_that_would_be_misread_is_refused(monkeypatch, name, text):
    with pytest.raises(ValidationError, match=name):
        read_setting(monkeypatch, name, text)


def test_kubernetes_service_links_are_ignored(monkeypatch):
    link = "tcp://10.0.0.11:80"
    assert read_setting(monkeypatch, "port", link) == 8000
    assert find_misspelled_variables({"GRAPHKILN_2_PORT": link}) == {}


def test_only_near_misses_of_a_settings_name_are_misspellings():
    unrelated = ["URL", "SERVICE_HOST", "SERVICE_PORT", "PORT_8000_TCP", "VERSION", "TOKEN"]
    names = [f"GRAPHKILN_{name}" for name in (*unrelated, "TOKENS", "MAX_UPLOAD_SIZE", "DATADIR")]
    assert find_misspelled_variables(dict.fromkeys([*names, "THREAD"], "1")) == {
        "GRAPHKILN_TOKENS": "GRAPHKILN_TOKEN",
        "GRAPHKILN_MAX_UPLOAD_SIZE": "GRAPHKILN_MAX_UPLOAD_BYTES",
        "GRAPHKILN_DATADIR": "GRAPHKILN_DATA_DIR",
    }


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ([], {"GRAPHKILN_CACHE_BYTES": "1,024MiB"}, "GRAPHKILN_CACHE_BYTES"),
        ([], {"GRAPHKILN_DATADIR": "data"}, "Did you mean GRAPHKILN_DATA_DIR?"),
        (["--data-dir", ""], {}, "the path is empty"),
    ],
)
def test_command_reports_a_wrong_setting(tmp_path, words, variables, message):
    variables = variables | {"GRAPHKILN_DATA_DIR": str(tmp_path / "data")}
    result = CliRunner(env=variables).invoke(main, ["backup", str(tmp_path / "copy"), *words])
    assert (bool(result.exit_code), message in result.output) == (True, True), result.output
