"""Runs each line of JSON text as code in one namespace, and answers with its traceback or ""."""

import json
import os
import sys
import traceback

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path[0] = ""
namespace = {"__name__": "__main__"}
for request in sys.stdin:
    try:
        exec(compile(json.loads(request), "snippet", "exec"), namespace)
        failure = ""
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
