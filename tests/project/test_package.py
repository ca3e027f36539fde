"""The package as it is installed."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, python
from test_docs import code_of


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(source, tmp_path):
    pytest.importorskip("hatchling")

    def pip(*arguments):
        offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)

    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("anabranch-*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs git and a checkout")
    pip("install", package, "--target", site := tmp_path / "site")
    script = code_of(ROOT / "README.md") + "import runtime; print(runtime.__file__)"
    result = python(script, tmp_path, first=[site])
    assert result.stdout.split() == [f"{site}/runtime/__init__.py"], result.stderr
    assert (site / "scheduler" / "py.typed").exists()
