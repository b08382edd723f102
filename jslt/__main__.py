import sys

from jslt.workflows.cli import main

sys.exit(main())
