"""`python3 -m kvseal.cli`, for a copy that is injected and so has no `kvseal` command."""

import sys

from kvseal.cli import main

sys.exit(main())
