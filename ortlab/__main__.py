import sys

from ortlab.cli import main

sys.exit(main())
