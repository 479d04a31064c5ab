"""The scripts and the library in examples/ are imported as they are when a script there is run."""

import sys

from ..support import ROOT

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES))
