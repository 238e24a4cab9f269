"""`polydomain predict` as a Ray job. From the repository's root:

ray job submit --runtime-env jobs/runtime_env.yaml -- \\
    python predict.py MODEL DATA --output FILE
"""

import sys

from polydomain.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
