"""`python launch/main.py` is the `advtext` command. Try `--help`."""

from adv_core.cli import main

if __name__ == "__main__":
    main()
