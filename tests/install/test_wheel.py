from pathlib import Path
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_of_the_package_its_command_and_its_licence_and_no_more(tmp_path):
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(built) as wheel:
        names = set(wheel.namelist())
        about = {name.partition("/")[2]: wheel.read(name) for name in names if ".dist-info/" in name}
    files = (ROOT / "src/wearout").rglob("*")
    package = {
        f.relative_to(ROOT / "src").as_posix() for f in files if f.is_file() and "__pycache__" not in f.parts
    }
    assert {name for name in names if ".dist-info/" not in name} == package
    assert {"wearout/py.typed", "wearout/report/assets/page.html"} <= package
    assert b"wearout = wearout.cli:main" in about["entry_points.txt"]
    assert "licenses/LICENSE" in about
