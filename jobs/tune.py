"""`polydomain tune` as a Ray job. From the repository's root:

ray job submit --runtime-env jobs/runtime_env.yaml -- \\
    python tune.py [CONFIG.yaml] [key=value ...]
"""

import sys

from polydomain.cli import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])
