"""The interpreter that a page's Python blocks share.

Each input line is one block as a JSON string. Each output line is its traceback, or "" on success.
"""

import json
import os
import sys
import traceback

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # what a block prints must not mix with the answers
sys.path[0] = ""
namespace = {"__name__": "__main__"}
for request in sys.stdin:
    try:
        exec(compile(json.loads(request), "snippet", "exec"), namespace)
        failure = ""
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
