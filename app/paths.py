"""Where the files that ship beside the packages are, in a checkout and in an installation."""

from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent

MIGRATIONS = _ROOT / "migrations"
STATIC = _ROOT / "static"
TEMPLATES = _ROOT / "templates"
