"""The degree of smoothing, decay rates, and graduation on a plain function.

The paper's figures 3, 10 to 13, 20 and 21. Nothing is trained.
"""

import igo_timm

if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("smoothing", description=__doc__))
