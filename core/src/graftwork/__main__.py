import sys

from graftwork.cli.main import main

sys.exit(main())
