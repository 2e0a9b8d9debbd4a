"""`python -m tests.support.simulated_cuda ARGUMENTS` is `python ARGUMENTS` on simulated GPUs, with its child processes."""

import os
import sys

from tests.support.simulated_cuda import variables

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables())
