"""One module for each suite. They are listed in slantile.bench.suite."""
