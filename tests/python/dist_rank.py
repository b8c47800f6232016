"""One rank of test_dist.py's launches. Arguments: the transport, and a folder for verdicts."""

import sys

import dist_cases

dist_cases.main(*sys.argv[1:])
