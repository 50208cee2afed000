import sys

from fastsde.cli import main

sys.exit(main())
