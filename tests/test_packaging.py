import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_goes_into_the_wheel():
    """An editable install finds a package that is not listed, so no other test would notice."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    sources = [*ROOT.glob("fastsde/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    folders = {".".join(source.parent.relative_to(ROOT).parts) for source in sources}
    assert {name.replace("fastsde.kernels", "kernels") for name in listed} == folders
