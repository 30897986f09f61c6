"""The commands of ``python -m lightning_zero``. The command line is public; these modules are not."""
