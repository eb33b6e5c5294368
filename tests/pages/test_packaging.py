"""What an installed copy holds. A checkout imports every folder, so no other test would miss one."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    folders = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "logicc").rglob("*.py")}
    assert set(settings["packages"]) == folders | settings["package-dir"].keys()
