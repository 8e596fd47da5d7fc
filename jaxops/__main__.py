import sys

from jaxops.cli import main

sys.exit(main())
