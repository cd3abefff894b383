"""Runs each `datamod` command of a JSON list in this process, which saves importing torch anew."""

import json
import sys

from datamod import cli

if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        print("$", *command, flush=True)
        sys.argv = ["datamod", *command]
        try:
            cli.main()
        except SystemExit as end:
            if end.code:
                raise
