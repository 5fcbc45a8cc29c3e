"""A chat in the terminal. The cache carries over, so each turn processes only its own tokens.

python examples/chat.py [MODEL] [FLAGS]

It runs `fastdecode chat`. fastdecode/cli/conversation.py shows how to keep a `fastdecode.Cache` between turns.
"""

import sys

from fastdecode.cli.main import main

if status := main(["chat", *(sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"])]):
    sys.exit(status)
