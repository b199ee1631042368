"""Run the `seedline` command as `python -m seedline`."""

from seedline.tools.cli.main import main

if __name__ == "__main__":
    main()
