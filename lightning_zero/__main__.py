"""Entry point of ``python -m lightning_zero``."""

from lightning_zero.cli.main import main

if __name__ == "__main__":
    main()
