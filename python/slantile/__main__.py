import sys

from slantile.cli import main

sys.exit(main())
