"""Checks that an sdist and a wheel hold what they should, and no more. Usage: contents.py CHECKOUT SDIST WHEEL"""

import re
import subprocess
import sys
import tarfile
import zipfile

checkout, sdist, wheel = sys.argv[1:]
tracked = set(subprocess.check_output(["git", "-C", checkout, "ls-files"], text=True).splitlines())
with tarfile.open(sdist) as source, zipfile.ZipFile(wheel) as built:
    in_sdist = {member.name.split("/", 1)[1] for member in source if member.isfile()}
    in_wheel = {
        re.sub(r"_native\..*", "_native", name)
        for name in built.namelist()
        if ".dist-info/" not in name and not name.endswith("/")
    }

for_sdist = {name for name in tracked if not name.startswith(".")} | {"PKG-INFO"}
for_wheel = {
    "pydsse/physics/_native",
    "pydsse/py.typed",
    *(name for name in tracked if name.startswith("pydsse/")),
    *(f"pydsse/{name}" for name in tracked if name.startswith("cli/")),
}
for archive, found, wanted in ((sdist, in_sdist, for_sdist), (wheel, in_wheel, for_wheel)):
    if found != wanted:
        sys.exit(f"{archive} lacks {sorted(wanted - found)}, and should not hold {sorted(found - wanted)}")
