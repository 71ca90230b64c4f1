"""The demo, installed outside the checkout. Only the dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from stream_engine.demo import PHOTOS
from support import ROOT


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_runs(tmp_path, origin):
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # through a source distribution
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    homes = "import stream_engine as e, stream_sources as s; print(e.__file__, s.__file__)"
    assert call(python, "-c", homes, cwd=tmp_path).count(str(packages)) == 2
    assert (packages / "stream_engine" / "demo" / "ATTRIBUTION.md").exists()
    table = call(python.with_name("stream-engine"), "demo", "--max-frames", 32, cwd=tmp_path)
    words = next(line for line in table.splitlines() if line.startswith("clear day")).split()
    assert words[2] == "32" and float(words[3].rstrip("%")) > 60


def test_the_photographs_are_small_and_all_credited():
    import pyarrow.parquet as pq

    credits = PHOTOS.with_name("ATTRIBUTION.md").read_text()
    assert PHOTOS.stat().st_size <= 4_000_000
    assert all(f"<{url}>" in credits for url in pq.read_table(PHOTOS)["source_url"].to_pylist())
