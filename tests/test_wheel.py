import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.live_server import LiveServer
from tests.small_models import scale

ROOT = Path(__file__).parent.parent


def test_the_wheel_serves_from_a_folder_that_has_its_own_app_and_models(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    # The dependencies are this environment's. Its own .pth files, which lead to the checkout, are
    # not followed.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = venv / "bin/graphkiln"
    program.write_text(f"#!{venv}/bin/python\nfrom api.cli import main\nmain()\n")
    program.chmod(0o755)
    for package in ("api", "app", "models"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('the wrong package')")

    with LiveServer(tmp_path / "data", program) as server:
        graph = server.graph("g")
        graph.add(scale())
        assert graph.run(x=[[1, 2]]) == {"y": [[2, 4]]}
        assert "Overview" in server.http.get("/").text
        assert server.http.get("/static/dashboard.css").is_success
