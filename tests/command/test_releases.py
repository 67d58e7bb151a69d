"""A set keeps its release, and releases of this library work together."""

import os
import shutil
import signal

import pytest

from ..earlier import unpack_earlier
from ..program.scripts import linux_only
from .harness import PROGRAM, Load, ask

pytestmark = [linux_only, pytest.mark.timeout(180)]


def start(site, how):
    current = site.folder / "current"
    inside = {"cwd": current, "env": {"PWD": str(current)}}
    match how:
        case "by its path":
            site.start(workers=1)
        case "from inside":
            site.start(workers=1, program=["program.py"], **inside)
        case "as a module":
            site.start(workers=1, program=["-m", "program"], **inside)
        case "by PYTHONPATH":
            paths = os.pathsep.join([str(current), os.environ["PYTHONPATH"]])
            (site.folder / "entry.py").write_text(
                "import os, runpy, sys\n"
                "sys.path[0] = os.environ['PYTHONPATH'].split(os.pathsep)[0]\n"
                "runpy.run_module('program', run_name='__main__')\n"
            )
            site.start(workers=1, program=["entry.py"], env={"PYTHONPATH": paths})


@pytest.mark.parametrize("how", ["by its path", "from inside", "as a module", "by PYTHONPATH"])
def test_a_deploy_follows_the_link_and_a_replacement_does_not(site, how):
    site.release("v1")
    start(site, how)
    site.deploy("v2")
    shutil.rmtree(site.folder / "v1")
    [pid] = site.expect_serving("v2")
    site.fail("v3", "import")
    site.release("v3", control="other.sock")
    assert not site.begin("reload")()["ok"]
    os.kill(pid, signal.SIGKILL)
    site.expect("running", "v2", 2)
    assert site.expect_serving("v2") != {pid}
    assert len(site.events("import", "v3")) == 1
    site.release("v4", control="other.sock")
    assert site.begin("reload")()["ok"]
    site.stop()


def using(folder):
    """Return the program, made to import the library from this folder."""
    code = PROGRAM.replace("import time\n", f"import time\nsys.path.insert(1, {str(folder)!r})\n")
    return code.replace(
        'say("in-service-at-turn", tl.current_service().in_service)',
        'say("library", hasattr(tl, "current_service"))',
    )


@pytest.mark.parametrize("master", ["earlier", "present"])
def test_a_master_deploys_workers_of_the_other_release_and_back(site, tmp_path, master):
    earlier, present = unpack_earlier(tmp_path), os.path.dirname(__file__) + "/../.."
    site.release("v1", using(earlier))
    if master == "earlier":
        code = "sys.argv[5:] = sys.argv[5:7] + sys.argv[9:]"  # it knows no --probation
        site.start(before=code, env={"PYTHONPATH": str(earlier)})
    else:
        site.start("--probation", "0.3")
    with Load(ask, site.port()) as load:
        site.deploy("v2", code=using(present))
        site.deploy("v3", code=using(earlier))
    site.stop()
    assert load.releases == {"v1", "v2", "v3"}
    libraries = {(event.release, event.detail) for event in site.events("library")}
    assert libraries == {("v1", "False"), ("v2", "True"), ("v3", "False")}
