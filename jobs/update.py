"""`polydomain update` as a Ray job. From the repository's root:

ray job submit --runtime-env jobs/runtime_env.yaml -- \\
    python update.py MODEL [key=value ...]
"""

import sys

from polydomain.cli import main

if __name__ == "__main__":
    main(["update", *sys.argv[1:]])
