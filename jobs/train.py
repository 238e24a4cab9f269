"""`polydomain train` as a Ray job. From the repository's root:

ray job submit --runtime-env jobs/runtime_env.yaml -- \\
    python train.py [CONFIG.yaml] [key=value ...]
"""

import sys

from polydomain.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
