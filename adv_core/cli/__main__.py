"""`python -m adv_core.cli` is the `advtext` command, for a job whose PATH may lack that."""

from adv_core.cli import main

if __name__ == "__main__":
    main()
