"""One rank of test_dist.py's launches. Arguments: the transport, and a folder for verdicts."""

import os
import sys

import dist_cases

if "MODELS" in os.environ:
    import dist_model_cases  # noqa: F401

dist_cases.main(*sys.argv[1:])
