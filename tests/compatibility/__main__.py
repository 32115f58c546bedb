"""Records in fixtures/surface/ what a release promises. Run it when the release is made."""

import argparse
import sys

from tests.compatibility import facts, reference, surface

argparse.ArgumentParser(facts.COMMAND, description=__doc__).parse_args()
reference.write()
announced = facts.announced(facts.CHANGELOG.read_text())
if breaks := surface.record(surface.PARTS, facts.RECORDED, facts.manual(), announced):
    sys.exit("\n  ".join(["Nothing was recorded, since this breaks a promise:", *breaks]))
