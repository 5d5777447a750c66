import sys

from faultline.cli.main import main

sys.exit(main())
