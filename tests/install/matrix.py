"""Install wearout as its users do, and have each extra do its job with nothing else installed.

    python tests/install/matrix.py [--source wheel|git] [--versions newest|pinned|oldest] [CHECK ...]

It tests the last commit, in a new virtual environment of the Python that runs it. It needs git, a package
index, redis-server and Java. Root ignores permissions, so `read-only` then runs as `nobody`, who must be able
to run that Python.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import traceback
import urllib.request
from contextlib import chdir, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
USE_PANDAS = """
import pandas, wearout
table = pandas.read_csv("log.csv", parse_dates=["timestamp"]).iloc[::-1]
assert wearout.fatigue_features(table).index.equals(table.index)
model = wearout.train(table, "ctr")
assert model.rank(table, history=table)["score"].notna().all()
assert isinstance(model.recommend(table, 1), pandas.DataFrame)
"""
WRITE_DELTA = """
import deltalake, polars
deltalake.write_deltalake("delta", polars.read_csv("log.csv"), mode="overwrite")
"""
RANK_LIVE = """
import sys, wearout
live = wearout.Reranker(*sys.argv[1:])
live.record("log.csv")
assert len(live.rank("u1", ["a", "b", "c"])) == 3
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


class Install:
    """One environment, to which an extra is added and from which it is removed again."""

    def __init__(self, folder, source, versions):
        self.folder, self.python = folder, folder / "venv/bin/python"
        clone = folder / "clone"
        run("git", "clone", "--quiet", ROOT, clone)
        run(sys.executable, "-m", "venv", folder / "venv")
        self.url = f"git+file://localhost{clone}"  # Older pips take no address without a host.
        if source == "wheel":
            self.pip("wheel", "--no-deps", "--wheel-dir", folder, clone)
            self.url = next(folder.glob("*.whl")).as_uri()
        self.limits = folder / "limits.txt"
        pinned = (clone / "constraints.txt").read_text()
        self.limits.write_text({"newest": "", "pinned": pinned, "oldest": lower_bounds(clone)}[versions])
        self.pip("install", "--quiet", "--no-compile", "-c", self.limits, f"wearout @ {self.url}")
        self.wearout("simulate --rows 8000 --out log.csv")

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments)

    def packages(self):
        return {package["name"].lower() for package in json.loads(self.pip("list", "--format", "json"))}

    def command(self, line):
        return [self.folder / "venv/bin/wearout", *line.split()]

    def wearout(self, line, **options):
        return run(*self.command(line), **options)

    @contextmanager
    def extra(self, name, needed_by):
        """The command must name the missing extra, which is then installed for the block."""
        refused = subprocess.run(self.command(needed_by), capture_output=True, text=True, timeout=600)
        assert refused.returncode == 2 and f"'{name}' extra" in refused.stderr, refused.stderr
        with self.added(f"wearout[{name}] @ {self.url}"):
            yield

    @contextmanager
    def added(self, requirement):
        before = self.packages()
        self.pip("install", "--quiet", "--no-compile", "-c", self.limits, requirement)
        try:
            yield
        finally:
            self.pip("uninstall", "--yes", *self.packages() - before)


def lower_bounds(clone):
    """Each dependency in the oldest minor version allowed. Its first patches may have been withdrawn."""
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    needs = [
        *project["dependencies"],
        *(n for some in project["optional-dependencies"].values() for n in some),
    ]
    bounds = (re.match(r"([\w-]+)(?:\[.*\])?>=(\d+)(\.\d+)?", need) for need in needs)
    return "".join(f"{bound[1]}=={bound[2]}{bound[3] or '.0'}.*\n" for bound in bounds if bound)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, f"{command[0]} ended"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def bare(install):
    assert not install.packages() & {"torch", "pandas", "pyarrow", "onnxruntime"}
    install.wearout("run log.csv --out out")
    assert {"report.html", "diagnosis.json", "results.json", "model"} <= {
        p.name for p in Path("out").iterdir()
    }
    install.wearout("features log.csv --out features.csv")
    install.wearout("rank out/model log.csv --history log.csv --out ranked.parquet")
    run(install.python, "-c", RANK_LIVE, "out/model", "state.db")
    install.wearout("export state.db --out export.parquet")
    install.wearout("simulate --rows 8000 --set scenario=app --out app.parquet")
    install.wearout("diagnose app.parquet --items app.items.parquet --group tags --out app")


def pandas(install):
    """Tables go in and come out without PyArrow, which pandas does not bring."""
    with install.added("pandas"):
        run(install.python, "-c", USE_PANDAS)


def read_only(install):
    """Neither the installation nor the home folder can be written, and nothing is compiled yet."""
    venv, home, out = install.folder / "venv", install.folder / "home", install.folder / "writable"
    for cache in list(venv.glob("lib/*/site-packages/wearout/**/__pycache__")):
        shutil.rmtree(cache)
    home.mkdir()
    out.mkdir()
    out.chmod(0o777)
    install.folder.chmod(0o755)
    user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    user |= {"env": {"HOME": str(home), "PATH": os.defpath}, "cwd": out}
    run("chmod", "-R", "a+rX,a-w", venv, home, "log.csv")
    try:
        for place in (home, *venv.glob("lib/*/site-packages/wearout")):
            assert subprocess.run(["touch", place / "probe"], capture_output=True, **user).returncode
        install.wearout("run ../log.csv --out out", **user)
        assert (out / "out/report.html").is_file()
    finally:
        run("chmod", "-R", "u+w", venv, home, "log.csv")


def serve(install):
    install.wearout("train log.csv --model far --out far")
    port = free_port()
    line = f"serve far --history log.csv --store served.db --port {port}"
    body = json.dumps({"user_id": "u1", "candidates": [{"item_id": "a"}, {"item_id": "b"}]}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with install.extra("serve", line), listening(install.command(line), port):
        assert len(json.load(direct.open(f"http://127.0.0.1:{port}/rank", body))["items"]) == 2
        for page in ("docs", "metrics", "healthz"):
            assert direct.open(f"http://127.0.0.1:{port}/{page}").read()


def redis(install):
    install.wearout("train log.csv --model ctr --out ctr")
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    line = f"export {url} --out redis.parquet"
    server = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with listening(server, port), install.extra("redis", line):
        run(install.python, "-c", RANK_LIVE, "ctr", url)
        install.wearout(line)


def tune(install):
    line = "tune log.csv --model far --trials 2 --out tuned"
    with install.extra("tune", line):
        install.wearout(line)
    install.wearout("train log.csv --model far --config tuned/best.toml --out tuned-model")


def spark(install):
    line = "features log.csv --spark local[1] --out spark.csv"
    with install.extra("spark", line):
        install.wearout(line)
    install.wearout("features log.csv --out local.csv")
    assert Path("spark.csv").read_text() == Path("local.csv").read_text()


def delta(install):
    with install.added("deltalake"):
        run(install.python, "-c", WRITE_DELTA)
    with install.extra("delta", "check delta"):
        assert install.wearout("check delta") == install.wearout("check log.csv")


def neural(install):
    line = "train log.csv --model frec --set epochs=1 --set history_length=10 --out frec"
    with install.extra("neural", line):
        install.wearout(line)
        install.wearout("rank frec log.csv --history log.csv --out neural.csv")


def onnx(install):
    if not Path("frec").is_dir():
        neural(install)
    line = "rank frec log.csv --history log.csv --out onnx.csv"
    with install.extra("onnx", line):
        assert "torch" not in install.packages()
        install.wearout(line)
    assert Path("onnx.csv").read_text() == Path("neural.csv").read_text()


CHECKS = {
    check.__name__.replace("_", "-"): check
    for check in (read_only, bare, pandas, serve, redis, tune, spark, delta, neural, onnx)
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Of {', '.join(CHECKS)}; by default all.")
    parser.add_argument("--source", choices=("wheel", "git"), default="wheel")
    parser.add_argument("--versions", choices=("newest", "pinned", "oldest"), default="newest")
    given = parser.parse_args()
    if unknown := set(given.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="wearout-install-") as folder, chdir(folder):
        install = Install(Path(folder), given.source, given.versions)
        for check in given.checks or CHECKS:
            try:
                CHECKS[check](install)
                print(f"{check}: passed", flush=True)
            except (AssertionError, OSError, subprocess.TimeoutExpired):
                failed.append(check)
                print(f"{check}: FAILED\n{traceback.format_exc()}", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
